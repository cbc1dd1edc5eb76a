"""Collects the live stacks of a job's ranks."""
