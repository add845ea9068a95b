# Any other argument of DataLoader may be set too. val.*, test.* and predict.* override these for one stage.
batch_size: 32  # Per process.
shuffle: true  # For map-style training data.
drop_last: false  # For training data.
num_workers: 0
collate_fn: null
shard: auto
reload: false
