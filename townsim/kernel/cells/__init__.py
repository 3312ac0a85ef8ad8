"""Compiles and runs one cell, and what a cell finds around it: helpers, proxies and output."""
