"""The tagged encoding of field values, and the hashes that are made from it."""
