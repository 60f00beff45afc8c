"""Which node is slow or faulty, judged over many jobs, with no I/O."""
