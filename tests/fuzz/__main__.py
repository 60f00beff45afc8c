"""Runs one target under atheris. Arguments after the folder are libFuzzer's."""

import random
import sys
from importlib import import_module
from pathlib import Path

import atheris

name, folder, *options = sys.argv[1:]
with atheris.instrument_imports(include=["racktel", "google.protobuf.json_format"]):
    target = import_module(f"tests.fuzz.{name}")
corpus = Path(folder)
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.seeds()):
    (corpus / f"seed{number}").write_bytes(seed)


def mutate(data, max_size, seed):
    """Half the time keep the input's structure, which random bytes seldom do."""
    if seed % 2 and hasattr(target, "mutate"):
        return target.mutate(data, random.Random(seed))[:max_size]
    return atheris.Mutate(data, max_size)


arguments = [name, folder, f"-artifact_prefix={corpus}-", "-timeout=20", *options]
atheris.Setup(arguments, target.check, custom_mutator=mutate)
atheris.Fuzz()
