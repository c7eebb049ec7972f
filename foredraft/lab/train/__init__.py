"""Trains a draft head for a model, from the model's own text."""
