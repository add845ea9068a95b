# Your own recordings, from JSON Lines manifests with wav and txt (WeNet) or audio_filepath and text (NeMo).
# Needs loader=prebatched. Validation and the test run if they have a path.

# A batch holds at most this many frames of 10 ms, padding included. A longer recording is a batch of its own.
frame_budget: 4800
# How many shapes of batch each manifest gives. 0 sorts instead and pads to the longest, which wastes less on CPU and GPU.
buckets: 3

train:
  _target_: xltrain.experiments.speech.manifest.recordings
  path: ???
  shuffle: true
  frame_budget: ${dataset.frame_budget}
  buckets: ${dataset.buckets}
val:
  _target_: xltrain.experiments.speech.manifest.recordings
  path: null
  frame_budget: ${dataset.frame_budget}
  buckets: ${dataset.buckets}
test:
  _target_: xltrain.experiments.speech.manifest.recordings
  path: null
  frame_budget: ${dataset.frame_budget}
  buckets: ${dataset.buckets}
