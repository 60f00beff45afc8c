"""From samples and accounting to figures and findings. Nothing here does I/O."""
