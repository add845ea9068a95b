# @package _global_
defaults:
  - override /accel: cpu
  - override /optim: sgd

model:
  _target_: tests.released.programs.Regression
dataset:
  train:
    _target_: tests.released.programs.Noisy
    count: 40
  val:
    _target_: tests.released.programs.Plain
loader:
  batch_size: 2
callbacks:
  terminate:
    _target_: tests.released.programs.Terminate
    step: 0
engine:
  max_epochs: 3
