"""How much each GPU waits, and for whom."""
