_target_: xltrain.schedules.constant
warmup_steps: 0
