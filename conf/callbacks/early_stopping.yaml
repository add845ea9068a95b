early_stopping:
  monitor: null  # The first validation loader's loss.
  mode: null  # min or max; by default, as the metric or its name tells.
  patience: 3
