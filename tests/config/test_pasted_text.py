"""Settings as they are pasted from a web page."""

import pytest

from racktel.config.bind import mapping
from racktel.config.document import parse_document
from racktel.convert.table import parse_toml
from racktel.errors import ConfigError


def test_a_no_break_space_that_turns_a_mapping_into_text_is_named():
    node = parse_document("http:\n  endpoint:\xa0localhost:4318\n", "c.yaml")
    with pytest.raises(ConfigError, match="expected a mapping.*no-break space"):
        mapping(mapping(node, "")["http"], "http")


def test_a_code_fence_around_telegrafs_file_is_named():
    with pytest.raises(ConfigError, match="remove the ``` lines"):
        parse_toml("```toml\n[[inputs.cpu]]\n```\n", "telegraf.conf", [])
