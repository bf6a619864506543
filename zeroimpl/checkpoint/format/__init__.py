"""zeroimpl's own checkpoint format."""
