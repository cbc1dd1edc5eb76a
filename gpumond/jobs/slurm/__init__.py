"""Jobs as Slurm runs them."""
