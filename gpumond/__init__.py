"""A GPU monitor that names the GPU which holds a job up."""

from gpumond.phases import phase

__all__ = ["phase"]
__version__ = "0.3.0"
