"""The tuned path on a device: Llama-shaped models in steps of a few fixed shapes."""
