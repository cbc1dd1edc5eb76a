"""A node's status for a terminal."""
