name: replicate
