# Every run has this one. Other trackers come beside it.
tensorboard:
  _target_: xltrain.trackers.TensorBoard
