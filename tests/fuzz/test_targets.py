"""A short seeded run of each target, without atheris."""

import random
from importlib import import_module

import pytest


@pytest.mark.filterwarnings("ignore::FutureWarning")  # protobuf, on `true` for a number
@pytest.mark.parametrize("name", ["otlp_protobuf", "otlp_json", "shared_memory"])
def test_mutated_input_is_refused_or_handled(name, private_ipc):
    target, rng = import_module(f"tests.fuzz.{name}"), random.Random(0)
    seeds = target.seeds()
    for _ in range(1000):
        data = rng.choice(seeds)
        for _ in range(rng.randint(1, 4)):
            data = target.mutate(data, rng)
        target.check(data)
