"""The lists, dicts and sets of fields, which log every write, and how other values are stored."""

from townsim.released_names import forwarder

__getattr__ = forwarder(__name__)
