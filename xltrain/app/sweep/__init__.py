"""`-m`: sweeps, on Hydra's sweeper and launcher interfaces. Start at `runner.py`.

A sweeper (Hydra's grid, Optuna) proposes jobs to the `Dispatcher`, which finds each job's folder in the `JobIndex` and
passes the unfinished ones to the launcher (`JobPool`, submitit). Under any launcher, a job runs as a `JobProcess`.
"""
