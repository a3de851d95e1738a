"""Synthetic mammograms for the demo, tests and warm-up. They are not suitable for measuring accuracy."""
