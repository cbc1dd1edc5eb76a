"""Faults of cards and links."""
