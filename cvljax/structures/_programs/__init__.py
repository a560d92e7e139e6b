"""Dynamic programs, and the structures that are nothing more."""
