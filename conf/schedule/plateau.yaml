_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
interval: eval
monitor: null  # The first validation loader's loss.
mode: null  # min or max; by default, as the metric or its name tells.
factor: 0.5
patience: 2
