"""Other profilers' files, as tables of kernels and the steps of each rank."""
