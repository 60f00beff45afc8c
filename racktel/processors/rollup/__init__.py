"""Merges the series of many processes into one set."""
