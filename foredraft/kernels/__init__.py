"""Backends: what runs a model's forward pass and holds its KV cache."""
