"""The `filelog` receiver: follows log files through their rotations."""
