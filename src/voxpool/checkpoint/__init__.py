"""A model's files. Only `weights` imports torch."""
