"""Describes what a session can use, for prompts, help and tool schemas."""
