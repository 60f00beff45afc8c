"""What is wrong on this node, and what to do about it. The command and the receiver share it."""
