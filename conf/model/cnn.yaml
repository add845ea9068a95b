_target_: xltrain.experiments.mnist.Cnn
channels: [16, 32]
dropout: 0.1
