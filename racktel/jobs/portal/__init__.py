"""The job portal: pages drawn on the server, with no script and no outside asset."""
