"""Acknowledged means safe: routing, queueing and retrying, written once for all exporters."""
