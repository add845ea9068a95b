# Later entries win. docs/config.md describes every key.
defaults:
  - _self_
  - dataset: null
  - model: null
  - loader: default
  - accel: auto
  - parallel: replicate
  - epoch: auto
  - optim: adamw
  - schedule: none
  - callbacks: default
  - tracker: null
  - experiment: null
  - debug: null
  - override hydra/launcher: process

mode: fit
resume: null
skip_batches: null
init: null
init_skip: null
init_rename: null
checkpoint: null
predictions: pt
objective: val/loss  # Unless you set it, a new sweep takes best/val/loss.
direction: null
detect_anomaly: false
vars: {}
find_lr: {}
find_batch_size: {}

engine:
  max_epochs: null
  max_steps: null
  max_tokens: null
  max_time: null
  global_batch_size: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  val_check_interval: 1.0
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 2
  overfit_batches: 0
  fast_dev_run: false
  precision: fp32
  channels_last: false
  matmul_precision: null
  compile: false
  capture: false
  recompute: false
  sync_batchnorm: false
  seed: 0
  deterministic: false
  log_every_n_steps: 50
  progress: true
  nonfinite: stop
  count_flops: false
  peak_tflops: null
  timeout: 30m
  remote: null

hydra:
  run:
    dir: outputs/${run_name:}/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: outputs/${run_name:}/${now:%Y-%m-%d_%H-%M-%S}
    subdir: ${hydra.job.num}
