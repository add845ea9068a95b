_target_: project.task.Classifier
width: 64
classes: ${dataset.arms}
