_target_: xltrain.schedules.linear
warmup_steps: 0
final_ratio: 0.0
