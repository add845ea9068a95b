# @package _global_
# A CTC speech recogniser on batches filled to a frame budget (a one-speaker demo of spoken digits).
defaults:
  - override /dataset: speech_digits
  - override /model: speech_ctc
  - override /loader: prebatched
  - override /epoch: exhaust
  - override /optim: adamw
  - override /schedule: constant
  - _self_

optim:
  lr: 2e-3

schedule:
  warmup_steps: 20

engine:
  capture: xla
  max_epochs: 3
  gradient_clip_val: 1.0

objective: val/error_rate
