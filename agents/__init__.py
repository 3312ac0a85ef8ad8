"""Agents: models, prompts, reply parsing and the loop that joins them to a session."""
