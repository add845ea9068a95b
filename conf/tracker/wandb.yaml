_target_: xltrain.trackers.WandB
project: null  # WANDB_PROJECT, or else xltrain.
mode: null  # online or offline; by default, as W&B is set up.
