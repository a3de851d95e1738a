"""Model inputs and embeddings: tf.data pipelines, the cache and Apache Beam."""
