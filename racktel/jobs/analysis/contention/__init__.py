"""Finds when a shared file system was slow, who suffered, and what caused it."""
