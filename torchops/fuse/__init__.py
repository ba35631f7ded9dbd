"""Fuses the output head of a transformers model with its loss."""
