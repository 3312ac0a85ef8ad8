"""A small town."""
