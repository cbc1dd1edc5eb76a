import bz2
import gzip
import lzma
import re

import pytest

from gpumond.history.options import LogOptions
from gpumond.history.reader import read_log
from gpumond.model.errors import UserError
from tests.support.logs import smi_log

SAVED = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip, appended to": lambda text: b"".join(
        gzip.compress(part.encode()) for part in (text[:500], text[500:])
    ),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "gzipped UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "doubled returns": lambda text: text.replace("\n", "\r\r\n"),
    "no last line end": str.rstrip,
    "end-of-file mark": lambda text: text + "\x1a",
    "zeros after a crash": lambda text: text + "\0" * 4096,
}


@pytest.mark.parametrize("way", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(read, way):
    assert read(SAVED[way](smi_log())) == read(smi_log())


def test_a_cut_off_archive_gives_what_it_has(read):
    packed = gzip.compress(smi_log(seconds=2000).encode())
    log = read(packed[: len(packed) // 2])
    assert 500 < len(log.frames) < 1500
    assert re.match(r"what follows line \d+ cannot be read: it is cut off", log.notes[0])


@pytest.mark.parametrize("seconds", [10, 2000])
def test_a_gzip_file_with_no_trailer_loses_no_row(read, seconds):
    text = smi_log(seconds=seconds)
    assert read(gzip.compress(text.encode())[:-8]).frames == read(text).frames


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "the file is empty"),
        (b"\n \n", "the file is empty"),
        (b"PK\x03\x04....", "save the sheet as CSV"),
        (b"\x1f\x8bnot gzip at all", "cannot be read"),
        (b"\xfd7zXZ\x00not xz at all, really", "cannot be read"),
        (smi_log().encode() + b"x" * 2**21, "line 22 is longer than the limit of 1 MiB"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_named(read, content, problem):
    with pytest.raises(UserError, match=f"gpu.log: .*{problem}"):
        read(content)


@pytest.mark.parametrize(("name", "problem"), [("gone.csv", "No such file"), ("", "directory")])
def test_a_path_that_is_no_file_is_named(tmp_path, name, problem):
    with pytest.raises(UserError, match=f"{tmp_path / name}: cannot be read: .*{problem}"):
        read_log(str(tmp_path / name), LogOptions())
