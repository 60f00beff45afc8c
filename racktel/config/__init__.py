"""From YAML in the OpenTelemetry Collector's form to checked, typed settings."""
