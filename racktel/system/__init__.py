"""The machine that racktel runs on: kernel files, commands, state files, systemd and plugins."""
