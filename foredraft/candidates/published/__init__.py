"""The heads that others train and publish for a model: EAGLE-3, DFlash and Gemma 4's assistant."""
