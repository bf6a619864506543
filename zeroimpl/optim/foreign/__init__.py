"""Running other libraries' optimizers on shards."""
