"""Gives plain Python objects rollback, authors and a record, without changing what they are.

`strategies` saves and compares one object. `barriers` reports each object that code touches to the
`tracker`, which compares those within a transaction; `reach` saves what has no barrier, and `undo`
puts objects back. The `heap` keeps the tracked objects between transactions. `recording` turns
their changes into data, which `table` reads and `rebuild` applies.
"""
