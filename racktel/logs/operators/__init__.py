"""The Collector's `operators`, which turn lines into log records."""
