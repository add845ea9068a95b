arms: 3
noise: 0.3
train:
  _target_: project.data.Spirals
  size: 4096
  arms: ${dataset.arms}
  noise: ${dataset.noise}
  seed: 0
val:
  _target_: project.data.Spirals
  size: 512
  arms: ${dataset.arms}
  noise: ${dataset.noise}
  seed: 1
test:
  _target_: project.data.Spirals
  size: 512
  arms: ${dataset.arms}
  noise: ${dataset.noise}
  seed: 2
