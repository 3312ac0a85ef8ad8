"""Moves objects and the user's code into and out of a kernel."""
