"""SPDK targets, through their JSON-RPC interface."""
