"""The `cpuinfo` part of the `hpc` source."""

import pytest

from receivers.hpc.cpu import Model
from receivers.hpc.settings import HpcSettings

X86 = "processor\t: 0\nmodel\t\t: 1\nmodel name\t: AMD EPYC 7763  64-Core\ncpu MHz\t\t: 2450.0\n"
ARM = "processor\t: 0\nCPU implementer\t: 0x41\nCPU variant\t: 0x0\nCPU part\t: 0xd4f\n"
POWER = "processor\t: 0\ncpu\t\t: POWER9, altivec supported\nclock\t\t: 3800.000000MHz\n"


@pytest.mark.parametrize(
    "text, models",
    [
        (X86, ["AMD EPYC 7763 64-Core"]),
        (ARM, ["0x41 0xd4f"]),
        (POWER, ["POWER9, altivec supported"]),
        ("processor\t: 0\n", []),
    ],
)
def test_the_first_processor_names_the_model(tmp_path, text, models):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(f"{text}\nprocessor\t: 1\nmodel name\t: another\n")
    part = Model(HpcSettings(root_path=str(tmp_path)))
    part.discover()
    assert [dict(columns[0].labels)["model"] for columns, _ in part.read()] == models
