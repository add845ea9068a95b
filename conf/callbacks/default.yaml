checkpoint:
  every: null  # Steps or a duration, on top of each epoch's end.
  monitor: null  # The first validation loader's loss.
  mode: min
  keep: 2
