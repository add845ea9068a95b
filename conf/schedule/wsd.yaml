_target_: xltrain.schedules.wsd
warmup_steps: 0
decay_ratio: 0.2
final_ratio: 0.0
