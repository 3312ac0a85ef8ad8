"""The server of the live page, for `townsim serve` and `--serve`."""
