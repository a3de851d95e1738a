"""The built-in pipeline files, installed as the package `mammo_tf_pipelines`."""
