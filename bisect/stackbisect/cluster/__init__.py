"""Runs probes as Slurm jobs, on nodes that see the files of this machine."""
