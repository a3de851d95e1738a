"""Run storage: the run directory, its stages and records, training lineage, and model blessing."""
