"""Listeners and clients that components share."""
