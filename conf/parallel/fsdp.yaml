name: fsdp
shards: null
blocks: auto
