"""Structures as the solvers see them."""
