"""The `lowvram` command."""
