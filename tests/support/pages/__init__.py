"""Checking the manual: its links, its names and its programs."""
