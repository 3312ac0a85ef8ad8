"""The `townsim` command."""
