_target_: xltrain.schedules.cosine
warmup_steps: 0
final_ratio: 0.0
