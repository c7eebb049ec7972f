"""The `foredraft` command."""
