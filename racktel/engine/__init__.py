"""Runs a configuration. It knows components only by their contract."""
