"""Where shards live: on the device, on the host or on disk. And the pools that lend buffers."""
