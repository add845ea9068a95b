# All of MNIST: 55,000 training, 5,000 validation and 10,000 test images.
root: data/mnist  # Holds the four IDX files. Missing ones are downloaded there.
mirrors:
  - https://ossci-datasets.s3.amazonaws.com/mnist/
  - https://storage.googleapis.com/cvdf-datasets/mnist/
stream: false  # true gives an IterableDataset that has no length and knows nothing of workers.
train:
  _target_: xltrain.experiments.mnist_data.whole
  split: train
  root: ${dataset.root}
  mirrors: ${dataset.mirrors}
  stream: ${dataset.stream}
val:
  _target_: xltrain.experiments.mnist_data.whole
  split: val
  root: ${dataset.root}
  mirrors: ${dataset.mirrors}
  stream: ${dataset.stream}
test:
  _target_: xltrain.experiments.mnist_data.whole
  split: test
  root: ${dataset.root}
  mirrors: ${dataset.mirrors}
  stream: ${dataset.stream}
