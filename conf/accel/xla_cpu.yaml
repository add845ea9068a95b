# The TPU's code path, on XLA's CPU devices.
name: xla_cpu
devices: 8
