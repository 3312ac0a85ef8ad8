"""Requests to model servers: each API's wire format, connections, errors and limits."""
