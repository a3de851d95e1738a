"""The `train`, `evaluate`, `sweep`, `calibrate` and `compare` workflows and their stages."""
