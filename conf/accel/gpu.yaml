name: gpu
processes: null  # One for each visible GPU.
