"""The kernel's part of a simulation: a world's hooks, sealed moves and resting characters."""
