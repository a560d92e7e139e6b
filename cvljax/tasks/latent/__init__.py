"""The tasks with a discrete latent variable: the signalling game and two VAEs."""
