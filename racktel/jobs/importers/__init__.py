"""Reads other tools' files: Slurm's accounting and TACC Stats' raw data."""
