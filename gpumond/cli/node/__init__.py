"""The commands that run, ask or control this node's daemon."""
