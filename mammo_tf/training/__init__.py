"""The training loop, fine-tuning, initial weights and model selection."""
