"""Noticing a long wait, and explaining where every rank is."""
