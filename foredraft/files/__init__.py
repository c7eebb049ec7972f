"""Reads users' files and writes results, for every command. Imports no torch."""
