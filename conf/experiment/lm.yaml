# @package _global_
# A small byte-level GPT on a packed mixture of Python's own code and prose, trained to a budget of tokens.
defaults:
  - override /dataset: python_text
  - override /model: gpt_tiny
  - override /loader: prebatched
  - override /epoch: steps
  - override /optim: muon_short
  - override /schedule: wsd
  - _self_

loader:
  joinable: true  # So that a TPU slice also joins the batches of evaluation, which are dicts.
epoch:
  steps: 250
optim:
  lr: 0.03
  weight_decay: 0.1
schedule:
  warmup_steps: 5
engine:
  max_tokens: 1_000_000
  gradient_clip_val: 1.0
callbacks:
  samples:
    _target_: xltrain.experiments.lm.task.Samples
