# @package _global_
# One batch of each stage and loader, and no checkpoint.
engine:
  fast_dev_run: true
