import gzip
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.model.errors import UserError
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
        return list(trace.read_trace(str(path)))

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


@given(st.integers(0, len(TEXT) - 1), st.booleans())
def test_a_cut_off_trace_is_refused(read, length, packed):
    data = gzip.compress(TEXT.encode())[:-1] if packed else TEXT.encode()
    with pytest.raises(UserError):
        read(data[:length])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"timestamp, index\n", "not a PyTorch profiler trace"),
        (b'{"format": "x"}\n{"time": 1}\n', "other kind of file"),
        (b"[" * 100_000, "nested too deeply|not JSON"),
        (b'{"traceEvents": [{"a": 1} {"a": 2}]}', "at character 26: expected ','"),
    ],
    ids=["csv", "lines", "deep", "comma"],
)
def test_the_message_names_the_cause(read, data, cause):
    with pytest.raises(UserError, match=cause):
        read(data)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_limit_counts_unpacked_bytes(read, monkeypatch, pack):
    monkeypatch.setattr(trace, "MAX_TRACE", 2048)
    with pytest.raises(UserError, match=r"2\.0 KiB at most"):
        read(pack(b"[" + b" " * 4096 + b"]"))
