"""The logs that a tier keeps: a bounded buffer on disk, and the ways to read it."""
