"""Small C libraries that stand in for those of hardware that a test machine lacks."""

import subprocess
from pathlib import Path

from tests.support import program


def compile_library(source, output):
    source = Path(__file__).with_name(source)
    flags = "-shared", "-fPIC", f"-Wl,-soname,{output.name}"
    subprocess.run([program("gcc"), *flags, "-o", output, source], check=True)
    return str(output)
