"""Slurm's accounting, and the state of its nodes and queues."""

from .source import SlurmSettings, SlurmSource

__all__ = ["SlurmSettings", "SlurmSource"]
