"""Language models: the interface, servers, budgets, reply caps and recording."""

# The default reply caps are here so that `townsim --help` can show them without importing a model.
REPLY_TOKENS = 400
REASONING_REPLY_TOKENS = 8_192
