"""The demo and its simulators. Every number that they make is invented, and says so."""
