"""Pictures, with or without a class."""
