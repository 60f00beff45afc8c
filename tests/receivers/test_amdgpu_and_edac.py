"""AMD GPUs and EDAC, on sysfs trees laid out as the kernel's source has them."""

from racktel.jobs.node.amd_gpus import AnyGpus
from racktel.jobs.node.gres import gpu_order
from racktel.receivers.amdgpu import AmdGpuSource
from racktel.receivers.hpc.source import HpcSource
from racktel.testing import build, poll, value
from tests.receivers.events import rig

KFD = "sys/class/kfd/kfd"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def amd_node(root):
    """The BMC's display is card0, and the GPUs' cards are not in PCI order."""
    write(root, {"sys/module/amdgpu/version": 1})
    write(root, {"sys/class/drm/card0/device/uevent": "DRIVER=ast\nPCI_SLOT_NAME=0000:02:00.0"})
    for card, bus in (1, "c6"), (2, "c1"):
        files = {"uevent": f"DRIVER=amdgpu\nPCI_SLOT_NAME=0000:{bus}:00.0", "unique_id": f"ab{bus}"}
        files |= {f"drm/renderD{127 + card}/dev": "", "mem_info_vram_used": card << 30}
        files |= {"gpu_busy_percent": 40 * card, "ras/umc_err_count": "ue: 0\nce: 7"}
        power = "power1_average" if card == 1 else "power1_input"
        files |= {f"hwmon/hwmon4/{power}": 91_500_000, "hwmon/hwmon4/temp1_input": 44_000}
        write(root / f"sys/class/drm/card{card}/device", files)
        properties = f"simd_count 440\ndrm_render_minor {127 + card}"
        write(
            root / f"{KFD}/topology/nodes/{card}", {"gpu_id": card * 99, "properties": properties}
        )
    write(root / f"{KFD}/topology/nodes/0", {"gpu_id": 0, "properties": "drm_render_minor 0"})
    write(root / f"{KFD}/proc/812", {"vram_99": 4096, "vram_198": 0})


def test_amd_gpus(tmp_path):
    assert poll(AmdGpuSource, {"root_path": str(tmp_path)}) == []
    amd_node(tmp_path)
    found = poll(AmdGpuSource, {"root_path": str(tmp_path)})
    assert value(found, "gpu.utilization", gpu="0", uuid="GPU-abc1") == 0.8
    assert value(found, "node_drm_gpu_busy_percent", card="card1") == 40
    assert [value(found, "gpu.power", gpu=gpu) for gpu in "01"] == [91.5, 91.5]
    assert [value(found, "gpu.processes", gpu=gpu) for gpu in "01"] == [0, 1]
    assert value(found, "gpu.temperature", gpu="1") == 44
    assert value(found, "gpu.ecc.errors", gpu="1", type="corrected") == 7
    assert not [one for one in found if one.metric.name in ("gpu.clock", "gpu.memory.limit")]


def test_jobs_find_amd_gpus_by_their_processes_and_by_slurms_numbers(tmp_path):
    amd_node(tmp_path)
    gpus = AnyGpus(tmp_path)
    assert gpus.present()
    assert [(g.name, g.minor, g.utilization, g.memory_by_pid) for g in gpus.read()] == [
        ("0", 129, 0.8, {}),
        ("1", 128, 0.4, {812: 4096}),
    ]
    write(tmp_path, {"gres.conf": "Name=gpu File=/dev/dri/renderD[128-129]"})
    assert gpu_order([tmp_path / "gres.conf"], "n1") == [128, 129]


def test_edac(tmp_path):
    files = {"ce_count": 9, "ue_count": 1, "ce_noinfo_count": 2, "csrow1/ce_count": 7}
    files |= {"dimm3/dimm_ce_count": 7, "dimm3/dimm_label": "DIMM_A1"}
    write(tmp_path / "sys/devices/system/edac/mc/mc1", files)
    found = poll(HpcSource, {"root_path": str(tmp_path), "parts": ["edac"]})
    assert value(found, "node_edac_correctable_errors_total", controller="1") == 9
    assert value(found, "node_edac_uncorrectable_errors_total") == 1
    rows = "node_edac_csrow_correctable_errors_total"
    assert [value(found, rows, csrow=row) for row in ("1", "unknown")] == [7, 2]
    assert value(found, "edac.dimm.correctable_errors", label="DIMM_A1") == 7


async def test_errors_that_rise_are_events_of_their_part(tmp_path):
    amd_node(tmp_path)
    memory = tmp_path / "sys/devices/system/edac/mc/mc0"
    write(memory, {"ce_count": 9, "ue_count": 1})
    sources = [build(kind, {"root_path": str(tmp_path)}) for kind in (AmdGpuSource, HpcSource)]
    async with rig.watching(tmp_path, *sources) as receiver:
        for source in sources:
            await rig.poll(source)
        write(memory, {"ue_count": 3})
        write(tmp_path, {"sys/class/drm/card1/device/ras/umc_err_count": "ue: 1\nce: 8"})
        for source in sources:
            await rig.poll(source)
            await source.close()
        receiver.see_kernel_line("amdgpu 0000:c1:00.0: amdgpu: GPU reset(2) failed", 1e9, 1)
    assert [(event.kind, event.part, event.count) for event in rig.sent(receiver)] == [
        ("gpu_memory_error", "gpu:GPU-abc6", 1),
        ("memory_error", "memory:mc0", 2),
        ("gpu_error", "gpu:GPU-abc1", 1),
    ]
    assert rig.sent(receiver)[0].concerns("pci:0000:c6:00")
