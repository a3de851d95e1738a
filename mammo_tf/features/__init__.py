"""Handcrafted features of a region. Never imports TensorFlow. docs/features.md defines each one."""
