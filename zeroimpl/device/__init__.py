"""The device that a rank computes on, and the order of work there."""
