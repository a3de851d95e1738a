"""Inference with an exported model, and aggregation of its predictions by breast and exam."""
