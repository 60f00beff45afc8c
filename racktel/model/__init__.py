"""Telemetry as it moves through the collector. Nothing here does I/O."""
