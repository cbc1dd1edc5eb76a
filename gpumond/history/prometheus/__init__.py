"""The past as Prometheus keeps it, read through its HTTP API."""
