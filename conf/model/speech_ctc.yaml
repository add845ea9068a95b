# A small convolutional CTC recogniser that spells UTF-8 bytes.
_target_: xltrain.experiments.speech.model.Recogniser
width: 128
layers: 3
kernel: 7
dropout: 0.0
