"""The sources that come with racktel. Installed as `racktel.receivers`."""
