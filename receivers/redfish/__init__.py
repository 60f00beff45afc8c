"""BMCs, through Redfish."""
