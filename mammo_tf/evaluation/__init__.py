"""Metrics, bootstrap intervals, thresholds and subgroups."""
