"""LLM agents that share one live Python runtime."""
