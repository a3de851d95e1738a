"""Settings, pipeline files and their formats."""
