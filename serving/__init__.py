"""The files for containers and other clients, which `mammo-tf serving-files` writes out."""
