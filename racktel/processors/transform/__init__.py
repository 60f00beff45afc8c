"""The `transform` processor: OTTL statements on metrics, logs and spans."""
