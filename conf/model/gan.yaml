_target_: xltrain.experiments.mnist_gan.Gan
latent: 64
hidden: 256
