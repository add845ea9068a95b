# @package _global_
# 20 steps, with a profiler trace of five of them, and the time spent in the loader.
callbacks:
  profiler:
    wait: 5
    warmup: 2
    active: 5
engine:
  max_steps: 20
  val_check_interval: 1.0
