"""Trying settings on a script."""
