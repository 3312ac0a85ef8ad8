"""The built-in worlds. They use only what a user's world can use."""
