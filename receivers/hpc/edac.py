"""Memory errors, under node_exporter's names."""

from collections.abc import Iterator

from racktel.system.kernel_files import numbered, text

from . import metrics
from .part import Column, HpcPart


class Edac(HpcPart):
    name = "edac"

    def discover(self) -> None:
        self.add_numbers(self._counts())

    def _counts(self) -> Iterator[tuple[str, Column]]:
        top = f"{self.root}/sys/devices/system/edac/mc"
        for controller in numbered(top, "mc"):
            folder, own = f"{top}/mc{controller}", ("controller", controller)
            for kind, (whole, by_row, by_module) in metrics.EDAC.items():
                yield f"{folder}/{kind}_count", Column(whole, (own,))
                yield f"{folder}/{kind}_noinfo_count", Column(by_row, (own, ("csrow", "unknown")))
                for row in numbered(folder, "csrow"):
                    yield f"{folder}/csrow{row}/{kind}_count", Column(by_row, (own, ("csrow", row)))
                for prefix in "dimm", "rank":
                    for place in numbered(folder, prefix):
                        module = f"{folder}/{prefix}{place}"
                        labels = own, ("dimm", place), ("label", text(f"{module}/dimm_label"))
                        yield f"{module}/dimm_{kind}_count", Column(by_module, labels)
