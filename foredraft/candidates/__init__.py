"""Drafters, one a file, and the registry that turns a spec into one."""
