"""Where shards live, and the pool that lends full-size buffers."""
