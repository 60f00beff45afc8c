import pytest

from racktel.engine.loading import built_in_configs, load_config, load_receivers, read_configs
from racktel.engine.service import Service
from racktel.errors import ConfigError
from racktel.model.hostlist import expand_hosts

VALID = """receivers:
  spdk:
    endpoint: http://127.0.0.1:1
    password: 0123
    collection_interval: 1m30s
exporters:
  debug:
service:
  pipelines:
    metrics: {receivers: [spdk], exporters: [debug]}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return load_config(read_configs([str(tmp_path / "c.yaml")]))

    return load


def spdk(config):
    return config.pipelines[0].receivers[0].settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(load, encoding):
    settings = spdk(load(VALID.replace("\n", " \r\n\r\n"), encoding))
    assert (settings.password.reveal(), settings.collection_interval) == ("0123", 90)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "password:",
            "pasword:",
            r"c.yaml:4: receivers.spdk: .*`pasword`; did you mean `password`",
        ),
        ("1m30s", "90", r"c.yaml:5: receivers.spdk.collection_interval: expected a duration"),
        ("  debug:", "  debog:", r"c.yaml:7: .*unknown type `debog`; did you mean `debug`"),
        ("[spdk]", "[spkd]", r"c.yaml:10: .*`spkd` is not defined"),
        ("metrics:", "logs:", r"`spdk` does not handle logs"),
        ("[debug]", "[]", r"at least one of `exporters`"),
        ("    password", "\tpassword", r"c.yaml:4: invalid YAML.*not tabs"),
        ("collection_interval: 1m30s", "password: x", r"c.yaml:5: `password` is given twice"),
        ("0123", "${file:/no/such}", r"c.yaml:4: .*cannot read /no/such"),
        ("0123", "[" * 40 + "]" * 40, r"nested more than 32"),
        ("http://127.0.0.1:1", "ftp://u:secret@x", r"`ftp://x` is not a URL"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load(VALID.replace(old, new))


def test_aliases_cannot_blow_up(load):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(ConfigError, match="more than 500,000 values"):
        load("\n".join(["a0: &a0 [x]", *levels]))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("${env:SECRET}", "p$$a${HOME}'\"é: [x"),
        ("<${SECRET}>", "<p$$a${HOME}'\"é: [x>"),
        ("${env:UNSET:-fall:back}", "fall:back"),
        ("${env:EMPTY:-unused}", ""),
        ("a$$b$c", "a$b$c"),
        ("${file:FILE}", "from a file"),
    ],
)
def test_references(load, monkeypatch, tmp_path, written, expected):
    monkeypatch.setenv("SECRET", "p$$a${HOME}'\"é: [x")
    monkeypatch.setenv("EMPTY", "")
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbffrom a file\r\n")
    settings = spdk(load(VALID.replace("0123", written.replace("FILE", f"{tmp_path}/secret"))))
    assert settings.password.reveal() == expected
    assert not expected or expected not in repr(settings)


def test_later_files_merge_over_earlier_ones(tmp_path):
    (tmp_path / "site.yaml").write_text("receivers: {daos: {names: 2.6}}")
    receivers = load_receivers(read_configs(["node", str(tmp_path / "site.yaml")]))
    [daos] = [receiver.settings for receiver in receivers if receiver.id == "daos"]
    assert (daos.names, daos.collection_interval) == ("2.6", 10)


@pytest.mark.parametrize("tier", built_in_configs())
def test_the_built_in_configurations_are_valid(tier):
    assert Service(load_config(read_configs([tier]))).section("receivers")


def test_one_variable_joins_a_node_to_a_cluster(monkeypatch):
    def exporters():
        pipelines = load_config(read_configs(["node"])).pipelines
        return {exporter.id for pipeline in pipelines for exporter in pipeline.exporters}

    assert "otlp_http/cluster" not in exporters()
    monkeypatch.setenv("RACKTEL_CLUSTER", "http://127.0.0.1:1")
    assert "otlp_http/cluster" in exporters()


def test_a_wrong_variable_of_a_tier_is_named(monkeypatch):
    monkeypatch.setenv("RACKTEL_CLUSTER", "collector:4338")
    with pytest.raises(ConfigError, match=r"is not a URL .*\(check RACKTEL_CLUSTER[,)]"):
        load_config(read_configs(["node"]))


def test_host_ranges():
    assert expand_hosts("r[1-2]n[08-09],x") == ["r1n08", "r1n09", "r2n08", "r2n09", "x"]
    assert expand_hosts("https://[::1]:8[0,1]") == ["https://[::1]:80", "https://[::1]:81"]
    for wrong in "n[1-999999999999]", "n[3-1]", "n[1-2", "n[a]":
        with pytest.raises(ValueError):
            expand_hosts(wrong)


@pytest.mark.parametrize(
    "written", ["!hunter2", "*hunter2", "&hunter2", "!hunter2 x", "!a!hunter2"]
)
def test_a_password_that_yaml_takes_for_syntax_is_neither_emptied_nor_shown(load, written):
    with pytest.raises(ConfigError, match=r"c.yaml:4: .*quote") as caught:
        load(VALID.replace("0123", written))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("written", ["${env:SECRET", "${env:A:-${env:B}}"])
def test_a_broken_reference_is_not_taken_as_text(load, written):
    with pytest.raises(ConfigError, match=r"c.yaml:4: .*reference"):
        load(VALID.replace("0123", written))


def test_what_a_reference_holds_stays_out_of_errors(load, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    with pytest.raises(ConfigError, match=r"found the value of `\$\{env:SECRET\}`") as caught:
        load(VALID.replace("1m30s", "${env:SECRET}"))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("held", ["*", "*-nvme", "[::1]:4317", "a: b: c"])
def test_a_variable_may_hold_one_item_of_a_list(load, monkeypatch, held):
    monkeypatch.setenv("ITEM", held)
    config = load(VALID.replace("password: 0123", "histograms: ${env:ITEM}"))
    assert spdk(config).histograms == [held]


@pytest.mark.parametrize("written", ["111s" * 24 + "x", "1s" * 50 + "junk", "9" * 30 + "d"])
def test_an_absurd_duration_is_refused_at_once(load, written):
    with pytest.raises(ConfigError, match="expected a duration"):
        load(VALID.replace("1m30s", written))


@pytest.mark.parametrize("text", ["node]1[", "n" * 5000 + "[1-100000]"])
def test_a_host_range_that_cannot_be_names_is_refused(text):
    with pytest.raises(ValueError, match="bracket|longer"):
        expand_hosts(text)


def test_a_password_glued_to_its_key_is_not_shown(load):
    with pytest.raises(ConfigError, match=r"a space after `password`$"):
        load(VALID.replace("exporters:\n", "  spdk/2: {password:hunter2}\nexporters:\n"))


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (': "\\UFFFFFFFF"', "escape"),
        (': "\\U00110000"', "escape"),
        (":\xa00123", "line 4 has a no-b"),
    ],
)
def test_text_that_yaml_cannot_read_gets_a_reason(load, written, message):
    with pytest.raises(ConfigError, match=message):
        load(VALID.replace(": 0123", written))
