"""The built-in tiers. Installed as `racktel.pipelines`."""
