"""The HTML report, its figures, image overlays, exam layouts and TensorBoard summaries."""
