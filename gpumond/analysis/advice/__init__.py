"""What to change, and the verdict on a run."""
