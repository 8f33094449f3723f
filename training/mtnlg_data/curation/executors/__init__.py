"""Where curation's tasks run: local processes, Ray or Slurm."""
