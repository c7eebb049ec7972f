"""The backend that runs any transformers model through its own forward pass."""
