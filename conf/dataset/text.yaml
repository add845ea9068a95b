# Your own JSON Lines, Parquet, CSV, text or other files, mixed and packed. Needs loader=prebatched.
# A path is a pattern, a list of them, or those for each corpus by name. Validation and the test run if they have one.

tokenizer: null  # Bytes, or a Hugging Face tokenizer's name or folder.
length: 128  # Sequence length, in tokens.
batch_size: 16  # Sequences in a batch, per process.
format: null  # By each file's name, or one of records' formats, such as text or jsonl.
field: text  # Where a record has its text.
weights: null  # By corpus; equal by default.
weights_by: documents  # Or tokens.
stages: []  # Other weights for later: [{from_tokens: 8e8, weights: {code: 1, prose: 3}}].
on_error: raise  # Or skip, to leave bad records out.
max_bad_share: 0.01  # More skipped records than this stop the run.

train:
  _target_: xltrain.experiments.lm.batches.text_files
  path: ???
  held_out: false
  weights: ${dataset.weights}
  weights_by: ${dataset.weights_by}
  stages: ${dataset.stages}
  buffer: 1000  # The shuffle buffer, in documents for each corpus.
  format: ${dataset.format}
  field: ${dataset.field}
  on_error: ${dataset.on_error}
  max_bad_share: ${dataset.max_bad_share}
  tokenizer: ${dataset.tokenizer}
  length: ${dataset.length}
  batch_size: ${dataset.batch_size}
val:
  _target_: xltrain.experiments.lm.batches.text_files
  path: null
  held_out: true
  format: ${dataset.format}
  field: ${dataset.field}
  on_error: ${dataset.on_error}
  max_bad_share: ${dataset.max_bad_share}
  tokenizer: ${dataset.tokenizer}
  length: ${dataset.length}
  batch_size: ${dataset.batch_size}
test:
  _target_: xltrain.experiments.lm.batches.text_files
  path: null
  held_out: true
  format: ${dataset.format}
  field: ${dataset.field}
  on_error: ${dataset.on_error}
  max_bad_share: ${dataset.max_bad_share}
  tokenizer: ${dataset.tokenizer}
  length: ${dataset.length}
  batch_size: ${dataset.batch_size}
