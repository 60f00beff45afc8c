"""What a release offered is still there."""

import pytest

from tests.released import RELEASES, interface
from tests.support import eventually, fetch, free_port, parse_exposition, sample

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def test_nothing_of_the_interface_is_gone(release, processes):
    promised = set((release / "interface.txt").read_text().splitlines())
    offered = interface.static() | interface.served(release, processes)
    assert sorted(promised - offered) == []


def test_a_plugin_of_its_time_runs(release, processes):
    port, path = free_port(), processes.folder / "exported"
    config = f"""
receivers:
  old_source: {{collection_interval: 100ms, level: 7}}
processors:
  old_processor:
exporters:
  old_exporter: {{path: {path}}}
  prometheus: {{endpoint: "127.0.0.1:{port}"}}
service:
  pipelines:
    metrics:
      receivers: [old_source]
      processors: [old_processor]
      exporters: [old_exporter, prometheus]
"""
    processes.racktel(config, env={"PYTHONPATH": str(release / "plugin")})

    def served():
        return sample(parse_exposition(fetch(f"http://127.0.0.1:{port}/metrics")), "old_level")

    assert eventually(served) == 7
    assert eventually(lambda: path.exists() and b"old.level" in path.read_bytes())
