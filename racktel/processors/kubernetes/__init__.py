"""The `k8s_attributes` processor."""
