"""The job portal: pages made on the server, plots drawn in the browser, and no outside asset."""
