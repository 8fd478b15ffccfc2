"""What each `lowvram` command does."""
