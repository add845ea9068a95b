_target_: xltrain.trackers.MLflow
experiment: null  # MLFLOW_EXPERIMENT_NAME, or else xltrain.
uri: null  # MLFLOW_TRACKING_URI, or else MLflow's local store.
