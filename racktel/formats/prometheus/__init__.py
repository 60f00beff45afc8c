"""The mapping from OTLP metrics to Prometheus series. Nothing here does I/O."""
