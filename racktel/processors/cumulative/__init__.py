"""The `deltatocumulative` processor."""
