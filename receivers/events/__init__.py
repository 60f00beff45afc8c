"""The `events` receiver: turns what the other receivers see into events."""
