# A bundled tenth of MNIST: 5,500 training, 500 validation and 1,000 test images.
stream: false  # true gives an IterableDataset that has no length and knows nothing of workers.
train:
  _target_: xltrain.experiments.mnist_data.sample
  split: train
  stream: ${dataset.stream}
val:
  _target_: xltrain.experiments.mnist_data.sample
  split: val
  stream: ${dataset.stream}
test:
  _target_: xltrain.experiments.mnist_data.sample
  split: test
  stream: ${dataset.stream}
