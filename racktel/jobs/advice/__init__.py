"""What to ask for next time, and what is usual for an application. There is no I/O here."""
