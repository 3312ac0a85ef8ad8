"""The commands, one to a module.

`townsim --help` imports every module here, so each imports the rest of townsim only on use.
"""
