"""What the exporter and the receiver of each message broker share."""
