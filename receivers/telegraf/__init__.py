"""Sources under the names of Telegraf's inputs, which report its series."""
