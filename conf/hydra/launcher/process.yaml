# Runs each job of a sweep in a process of its own, on this machine.
_target_: hydra_plugins.xltrain_launcher.ProcessLauncher
# How many jobs run in parallel. On a machine with GPUs each gets one, and waits until one is free.
n_jobs: 1
