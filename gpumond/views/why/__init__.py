"""The answer of `gpumond why`."""
