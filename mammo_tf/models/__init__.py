"""Backbones, their registry and pretrained weights, and linear models."""
