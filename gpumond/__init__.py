"""A GPU monitor that names the GPU which holds a job up."""

__version__ = "0.1.0"
