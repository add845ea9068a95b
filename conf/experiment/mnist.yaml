# @package _global_
# MNIST as an ordinary dataset with a length.
defaults:
  - override /dataset: mnist_sample
  - override /model: mlp
  - override /epoch: length
  - override /optim: adam

loader:
  batch_size: 64
engine:
  capture: xla
  max_epochs: 5
