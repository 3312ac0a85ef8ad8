"""Reads Agent Skills from the user's folders, and writes those that agents save."""
