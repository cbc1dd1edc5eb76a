"""The commands that look at a job while it runs."""
