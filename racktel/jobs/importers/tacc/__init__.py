"""The formats of TACC Stats (HPCPerfStats): raw files and daemon messages."""
