"""The destinations that come with racktel."""
