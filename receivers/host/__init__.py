"""The `host` source: what the Linux kernel knows, under Telegraf's names."""
