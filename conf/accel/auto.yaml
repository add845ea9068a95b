# A TPU if there is one, else all GPUs, else the CPU.
name: auto
