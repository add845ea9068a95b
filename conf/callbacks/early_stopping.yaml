early_stopping:
  monitor: null  # The first validation loader's loss.
  mode: min
  patience: 3
