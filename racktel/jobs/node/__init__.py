"""What one node can tell about its jobs: hooks, the job id file, cgroups and GPUs."""
