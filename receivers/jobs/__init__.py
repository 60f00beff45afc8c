"""The jobs on this node, and what each uses."""
