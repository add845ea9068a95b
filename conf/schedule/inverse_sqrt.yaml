_target_: xltrain.schedules.inverse_sqrt
warmup_steps: 1000
