"""The `racktel` command. Data goes to stdout, logs to stderr."""
