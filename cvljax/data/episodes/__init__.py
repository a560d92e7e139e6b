"""Recorded episodes of navigation."""
