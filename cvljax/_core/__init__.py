"""What the core shares: arrays, loops, tracing and the `Mixture`."""
