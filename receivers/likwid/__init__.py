"""Hardware counters through LIKWID."""
