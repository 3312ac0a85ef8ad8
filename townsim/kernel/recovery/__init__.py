"""Saving a kernel, restoring it, and checking that it came back as it was."""
