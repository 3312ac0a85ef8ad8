"""The kernel: it holds the world and the sessions, and runs one entry at a time."""
