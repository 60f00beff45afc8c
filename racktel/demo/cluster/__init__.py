"""A simulated cluster with books of its own, by which racktel's job figures are judged."""
