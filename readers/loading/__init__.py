"""What serves any reader to a framework: decoding, lookups, task queues and saved positions."""
