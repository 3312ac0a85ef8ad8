"""Packs the host's objects for a kernel, and safely rebuilds what comes back."""
