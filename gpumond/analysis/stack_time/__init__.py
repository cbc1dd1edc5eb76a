"""Where the time of each rank goes, by its Python stacks."""
