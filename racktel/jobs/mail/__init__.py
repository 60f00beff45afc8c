"""Mail about jobs: Slurm's at a job's end, the digest of waste, and alerts about running jobs."""
