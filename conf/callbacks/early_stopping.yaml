early_stopping:
  monitor: null  # The first validation loader's loss.
  mode: null  # min or max; by default, inferred from the metric or its name.
  patience: 3
