# @package _global_
# MNIST as a stream with no length, read by 4 workers, in 10 epochs of 100 steps.
defaults:
  - override /dataset: mnist_sample
  - override /model: mlp
  - override /epoch: steps
  - override /optim: adam

dataset:
  stream: true
loader:
  batch_size: 64
  num_workers: 4
epoch:
  steps: 100
optim:
  lr: 2e-3
engine:
  capture: xla
  max_epochs: 10
