"""The places where a kernel can run: inline, in a child process, or under a Ray actor."""
