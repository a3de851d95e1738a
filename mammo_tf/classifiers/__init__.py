"""Classifier implementations and their Estimator and Classifier interfaces."""
