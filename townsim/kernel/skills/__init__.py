"""Agent Skills, as a kernel keeps and runs them."""
