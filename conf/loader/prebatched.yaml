# For a dataset that yields whole batches.
batch_size: null
shuffle: true  # For map-style training data.
num_workers: 0
collate_fn: null
shard: auto
reload: false
