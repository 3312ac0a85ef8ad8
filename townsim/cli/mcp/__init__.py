"""The servers of `townsim mcp`: a character or a runtime as tools, over stdio or HTTP."""
