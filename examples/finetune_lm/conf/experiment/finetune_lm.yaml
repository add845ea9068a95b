# @package _global_
# distilgpt2, fine-tuned on your own text files.
defaults:
  - override /epoch: steps
  - override /schedule: cosine

model:
  _target_: lm.LanguageModel
  name: distilbert/distilgpt2
dataset:
  block: 128
  train:
    _target_: lm.packed_text
    path: ???
    tokenizer: ${model.name}
    block: ${dataset.block}
    shuffle: 256
  val:
    _target_: lm.packed_text
    path: null
    tokenizer: ${model.name}
    block: ${dataset.block}
loader:
  batch_size: 4
epoch:
  steps: 20
optim:
  lr: 1e-4
schedule:
  warmup_steps: 5
engine:
  max_epochs: 3
  gradient_clip_val: 1.0
  log_every_n_steps: 10
objective: val/perplexity
