"""DAOS clients and engines, read from their System V shared memory without libdaos."""
