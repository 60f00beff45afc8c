"""The `prometheus` source: scrapes existing exporters."""
