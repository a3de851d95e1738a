"""Model export, loading as in TensorFlow Serving, and the gRPC client and server."""
