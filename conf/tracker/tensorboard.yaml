# Every run logs to TensorBoard. Any other tracker is in addition to it.
tensorboard:
  _target_: xltrain.trackers.TensorBoard
