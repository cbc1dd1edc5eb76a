"""A fleet's jobs and cards, from their history in Prometheus."""
