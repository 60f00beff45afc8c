"""Zipkin's and Jaeger's spans as OTLP, translated as by the Go Collector. No I/O."""
