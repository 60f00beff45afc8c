"""The extensions that come with racktel."""
