"""What is measured about a job. Each signal is declared once, and all else is derived from that.

A plugin adds its own through the entry point group `racktel.signals`; see docs/architecture.md.
"""
