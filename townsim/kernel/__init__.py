"""The kernel: it holds the world and the sessions, and handles one message at a time.

`kernel.py` dispatches each message, `cells/cell.py` runs a cell, and `executor.py` makes that a
transaction. If the cell fails, the transaction undoes its changes to entities, and `rollback/`
undoes its changes to plain objects.
"""
