"""Writes and opens the run file."""
