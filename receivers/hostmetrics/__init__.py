"""The `hostmetrics` source: the Collector's scrapers, under OpenTelemetry's names."""
