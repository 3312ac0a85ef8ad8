"""The host's side of a runtime: `Runtime`, `Session`, `Ref` and the backends."""
