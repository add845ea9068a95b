# An Optuna search, which needs the `optuna` extra:
#   python -m xltrain -m experiment=mnist hydra/sweeper=mnist_search
defaults:
  - optuna

n_trials: 12
# Trials that are drawn at a time; hydra.launcher.n_jobs says how many of them run in parallel.
n_jobs: 1
sampler:
  # Random trials before the sampler starts to learn from results.
  n_startup_trials: 5
params:
  optim.lr: tag(log, interval(1e-4, 3e-2))
  loader.batch_size: choice(32, 64, 128)
