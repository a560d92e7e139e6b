"""Navigation for embodied question answering."""
