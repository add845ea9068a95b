ema:
  decay: 0.999
