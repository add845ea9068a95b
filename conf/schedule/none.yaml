# The learning rate stays at optim.lr.
_target_: null
