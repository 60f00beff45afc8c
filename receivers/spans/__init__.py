"""The `zipkin` and `jaeger` receivers."""
