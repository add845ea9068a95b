_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
interval: eval
monitor: null  # The first validation loader's loss.
mode: null  # min or max; by default, inferred from the metric or its name.
factor: 0.5
patience: 2
