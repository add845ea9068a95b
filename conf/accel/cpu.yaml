name: cpu
processes: 1
