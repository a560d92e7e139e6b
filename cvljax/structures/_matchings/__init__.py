"""Matchings and their algorithms."""
