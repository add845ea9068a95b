# @package _global_
# A GAN on MNIST: two optimizers as phases, and image grids in TensorBoard.
defaults:
  - override /dataset: mnist_sample
  - override /model: gan
  - override /optim: adam

dataset:
  val: null
  test: null
loader:
  batch_size: 64
optim:
  lr: 4e-4
  betas: [0.5, 0.999]
callbacks:
  samples:
    _target_: xltrain.experiments.mnist_gan.SampleGrid
objective: train/generator/loss
engine:
  max_epochs: 20
