"""Turns passing metrics into what the job store keeps."""
