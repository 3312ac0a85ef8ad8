"""The tools of a Model Context Protocol server, as functions for cells."""
