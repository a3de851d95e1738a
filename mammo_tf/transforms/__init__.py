"""Image operations in stock TensorFlow ops, which run both in tf.data and in an export."""
