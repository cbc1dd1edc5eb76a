"""What `gpumond doctor` examines."""
