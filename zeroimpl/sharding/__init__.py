"""Which parameters travel together, and which rank owns which part of them."""
