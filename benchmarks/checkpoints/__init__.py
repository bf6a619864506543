"""Saving and loading: the command (`save_and_load`), its ranks (`measuring`), and the `savers`."""
