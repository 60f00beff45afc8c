"""What happens to hosts: the `model`, the built-in `kinds`, and events as OTLP log `records`."""
