"""The formats of Slurm's accounting."""
