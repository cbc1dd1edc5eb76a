"""Whether the node is fit for jobs."""
