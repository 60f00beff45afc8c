"""Other systems' wire formats: bytes in, bytes out, no I/O."""
