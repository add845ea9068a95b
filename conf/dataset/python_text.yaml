# The source of Python's library and the prose of its reference, mixed and packed. Needs loader=prebatched.

tokenizer: null  # Bytes, or a Hugging Face tokenizer's name or folder.
length: 128  # Sequence length, in tokens.
batch_size: 16  # Sequences in a batch, per process.
weights: {code: 3, prose: 1}

train:
  _target_: xltrain.experiments.lm.batches.python_text
  held_out: false
  weights: ${dataset.weights}
  tokenizer: ${dataset.tokenizer}
  length: ${dataset.length}
  batch_size: ${dataset.batch_size}
val:
  _target_: xltrain.experiments.lm.batches.python_text
  held_out: true
  tokenizer: ${dataset.tokenizer}
  length: ${dataset.length}
  batch_size: ${dataset.batch_size}
