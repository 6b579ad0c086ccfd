"""The `falchion` command."""
