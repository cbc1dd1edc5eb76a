"""Which files are one run, and one stream of frames for each node."""
