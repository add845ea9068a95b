name: fsdp
shards: null
blocks: auto
tensor: 1
plan: null
