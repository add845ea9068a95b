# @package _global_
# 200 steps on the same two batches: a sound model drives the loss towards 0.
defaults:
  - override /epoch: steps

epoch:
  steps: 50
loader:
  num_workers: 0
callbacks:
  early_stopping: null
engine:
  overfit_batches: 2
  max_steps: 200
  max_epochs: null
  val_check_interval: 1.0
  log_every_n_steps: 10
