"""Restricts cells in three layers: rules for their source, an audit hook, and Linux confinement."""
