"""An OpenTelemetry collector for HPC nodes, storage servers and DPUs."""

__version__ = "0.1.0"
