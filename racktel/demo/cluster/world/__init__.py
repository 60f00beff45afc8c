"""What happens in the simulated cluster. It imports nothing else of racktel."""
