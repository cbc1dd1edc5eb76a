import gzip
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.model.files import open_text
from gpumond.traces import chrome as trace

TRACE = {"schemaVersion": 1, "traceEvents": [{"name": "größe"}, {"dur": 12.5e3}], "after": 1234.5}
ITEMS = [
    ("schemaVersion", 1),
    ("traceEvents", {"name": "größe"}),
    ("traceEvents", {"dur": 12500}),
    ("after", 1234.5),
]
TEXT = json.dumps(TRACE, indent=2, ensure_ascii=False)
JSON = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(data):
        path.write_bytes(data)
        with open_text(str(path)) as chunks:
            return list(trace.read_items(chunks))

    return read


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_packing_encoding_and_line_ends_make_no_difference(read, pack, encoding):
    assert read(pack(TEXT.replace("\n", "\r\n").encode(encoding))) == ITEMS


def test_a_bare_list_of_events_is_a_trace(read):
    assert read(b'[{"a": 1},]') == [("traceEvents", {"a": 1})]


@given(st.lists(JSON, max_size=3), JSON, st.integers(1, 9))
def test_chunks_may_end_anywhere(read, events, other, chunk):
    with (
        mock.patch("gpumond.model.files._CHUNK_BYTES", chunk),
        mock.patch.object(trace, "CHUNKS_PER_FILL", 1),
    ):
        items = read(json.dumps({"other": other, "traceEvents": events}).encode())
    assert items == [("other", other), *(("traceEvents", event) for event in events)]


def test_a_cut_off_trace_gives_what_it_holds():
    for length in range(TEXT.index('"after"')):
        *items, last = trace.read_items(iter([TEXT[:length]] if length else []))
        assert (items, last) == (ITEMS[: len(items)], trace.CUT_OFF)
    assert len(items) == 3


@pytest.mark.parametrize(
    "flawed",
    [
        '{"name": "say "hi"", "args": {"a": [[1], [2]]}}',
        '{"name": "5" disk", "ts": 1}',
        '{"name": "k", "args": {"Process Group Description": , "b": 1}}',
        '{"name": "k", "dur": }',
        r'{"name": "C:\Users"}',
    ],
)
@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_a_broken_event_costs_no_other(monkeypatch, flawed, chunk):
    monkeypatch.setattr(trace, "CHUNKS_PER_FILL", 1)
    text = f'{{"id": , "traceEvents": [{flawed},\n{{"ts": 2}}, {flawed}], "after": 1}}'
    chunks = (text[at : at + chunk] for at in range(0, len(text), chunk))
    values = [value for _, value in trace.read_items(chunks)]
    assert values == [trace.BROKEN, trace.BROKEN, {"ts": 2}, trace.BROKEN, 1]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"format": "x"}\n{"time": 1}\n', "other kind of file"),
        (b"[" * 100_000, "nested too deeply|not JSON"),
    ],
    ids=["lines", "deep"],
)
def test_the_message_names_the_cause(read, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(data)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_limit_counts_unpacked_bytes(read, monkeypatch, pack):
    monkeypatch.setattr(trace, "MAX_TRACE", 2048)
    with pytest.raises(ValueError, match=r"2\.0 KiB at most"):
        read(pack(b"[" + b" " * 4096 + b"]"))
