"""Lets other processes use a named runtime."""
