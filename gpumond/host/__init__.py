"""What /proc, cgroups and the user database say about a process."""
