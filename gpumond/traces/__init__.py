"""Other profilers' files, as tables of kernels."""
