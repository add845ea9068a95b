# @package _global_
# Stop at the first NaN in a backward pass, with the traceback of the forward call behind it. Slow.
detect_anomaly: true
engine:
  compile: false
  nonfinite: stop
  log_every_n_steps: 1
