_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
interval: eval
monitor: null  # The first validation loader's loss.
mode: min
factor: 0.5
patience: 2
