"""Starting ranks and Slurm jobs, and reading other trainers' launch files."""
