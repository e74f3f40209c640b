"""`covey import`: other trainers' launch files, read and never run."""
