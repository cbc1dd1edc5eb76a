"""A node in a virtual machine: real systemd, Slurm and cgroups, and four stand-in GPUs."""
