"""One small module a command, imported on use."""
