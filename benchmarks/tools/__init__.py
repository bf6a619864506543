"""What surrounds training: the estimator, building a model, the DeepSpeed alias and the report."""
