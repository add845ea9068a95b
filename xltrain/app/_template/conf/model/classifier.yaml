_target_: project.task.Classifier
width: 256
classes: ${dataset.arms}
