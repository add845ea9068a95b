# @package _global_
# A small classifier on a stream of points.
defaults:
  - override /dataset: spirals
  - override /model: classifier
  - override /epoch: exhaust

loader:
  batch_size: 64
optim:
  lr: 3e-3
engine:
  max_epochs: 5
