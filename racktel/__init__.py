"""An OpenTelemetry collector for HPC nodes, storage servers and DPUs."""

from racktel.moved import forward_old_paths

__version__ = "0.1.0"

forward_old_paths()
