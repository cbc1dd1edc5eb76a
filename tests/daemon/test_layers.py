import argparse
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.model.errors import UserError

CLEAN = 'version = 1\ninterval = "5s"\ncompat = ["dcgm"]\n[web]\nlisten-address = ":1"\n'
NAMES = [name for name, _ in layers.settings_of(Config)]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("layers") / "config.toml"

    def load(content, **flags):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return layers.load(Config, argparse.Namespace(config=path, **flags))

    return load


def test_flags_beat_variables_which_beat_the_file(load, monkeypatch):
    assert load(CLEAN).interval == 5
    monkeypatch.setenv("GPUMOND_INTERVAL", "4s")
    monkeypatch.setenv("GPUMOND_WEB_LISTEN_ADDRESS", ":2")
    assert (load(CLEAN).interval, load(CLEAN).web.listen_address) == (4, ":2")
    assert load(CLEAN, interval="500ms").interval == 0.5


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("listen-address", "listen_address").replace('"5s"', "5"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("intervall = 1", "unknown key intervall; did you mean interval"),
        ('interval = "0.1s"', "interval: expected a duration from 200ms to 1h, not '0.1s'"),
        ("[detect]\nwaiting_share = nan", "detect.waiting-share: expected a number"),
        ("version = 2", "reads version 1, not 2"),
        ("a = \n", "not valid TOML.*line 1"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 2**21, "1 MiB at most"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


@given(st.sampled_from(NAMES), st.text(max_size=30) | st.text("-0123456789.e:[]ms", max_size=30))
def test_any_value_is_taken_or_refused_by_name(load, name, text):
    try:
        load("", **{name.replace("state-dir", "state_dir"): text})
    except UserError as error:
        assert str(error).startswith(f"--{name}: expected")


@given(st.integers(0, len(CLEAN)), st.binary(max_size=8))
def test_a_damaged_file_is_read_or_refused(load, place, junk):
    with contextlib.suppress(UserError):
        assert 0.2 <= load(CLEAN[:place].encode() + junk + CLEAN[place:].encode()).interval <= 3600
