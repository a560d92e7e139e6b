"""Feature vectors with one label each."""
