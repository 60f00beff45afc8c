"""Sources: receivers that are polled. The engine owns their clock, timeout and counting."""
