# @package _global_
# distilgpt2 with LoRA adapters, whose checkpoints leave the frozen base out.
defaults:
  - finetune_lm

model:
  _target_: lora.LoraModel
  rank: 4
  alpha: 16
  dropout: 0.05
  modules: [c_attn]
optim:
  lr: 1e-3
callbacks:
  checkpoint:
    save_frozen: false
objective: best/val/perplexity
