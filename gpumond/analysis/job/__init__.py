"""A job's run, from its history in Prometheus."""
