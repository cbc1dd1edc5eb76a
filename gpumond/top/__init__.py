"""The live view: a task on each node sends updates, which one screen shows."""
