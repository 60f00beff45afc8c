"""What each release stored and offered, in a folder named after its commit."""

from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.txt"))
