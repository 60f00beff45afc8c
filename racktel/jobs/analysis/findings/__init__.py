"""What went wrong in a job, in plain words: one rule for each kind, in `racktel.findings`."""
