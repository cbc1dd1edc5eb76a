"""The commands that read Prometheus, and the one that prints its rules."""
