"""Logs: what sources share, the operators that parse lines, and the store that keeps them."""
