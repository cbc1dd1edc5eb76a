"""Where each rank of a running job is, and why the others wait."""
