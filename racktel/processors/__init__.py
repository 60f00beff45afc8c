"""The processors that come with racktel."""
