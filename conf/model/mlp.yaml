_target_: xltrain.experiments.mnist.Mlp
hidden: [128, 256]
dropout: 0.0
