"""A MaxCompute project for tests: a loopback server, or a real one."""
