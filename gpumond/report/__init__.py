"""A run's summary and advice, for terminals and browsers."""
