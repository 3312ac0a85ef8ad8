"""Entities, their transactions and who may do what to them."""
