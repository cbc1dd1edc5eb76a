"""A snapshot as metrics and JSON, and the HTTP server."""
