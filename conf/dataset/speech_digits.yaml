# Digit strings joined from ten recordings of one speaker (Allison Smith, CC BY-SA 3.0). Needs loader=prebatched.

# A batch holds at most this many frames of 10 ms, padding included.
frame_budget: 4800
# The lengths that batches are padded to, in frames: a shape each. null sorts instead and pads to the longest.
buckets: [200, 400, 600]

train:
  _target_: xltrain.experiments.speech.digits.digit_strings
  split: train
  utterances: 1000
  frame_budget: ${dataset.frame_budget}
  buckets: ${dataset.buckets}
val:
  _target_: xltrain.experiments.speech.digits.digit_strings
  split: val
  utterances: 200
  frame_budget: ${dataset.frame_budget}
  buckets: ${dataset.buckets}
test:
  _target_: xltrain.experiments.speech.digits.digit_strings
  split: test
  utterances: 200
  frame_budget: ${dataset.frame_budget}
  buckets: ${dataset.buckets}
