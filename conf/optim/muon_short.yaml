# Muon for runs of a few hundred steps, in which the usual momentum of 0.95 lags too far behind.
defaults:
  - muon

momentum: 0.9
betas: [0.95, 0.999]
