"""Jobs: their records, what they used, and what went wrong. Start at `store.JobStore`."""
