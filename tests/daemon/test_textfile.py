import os

import pytest

from gpumond.daemon import textfile


def test_a_reader_keeps_the_whole_old_file(tmp_path):
    path = tmp_path / "gpumond.prom"
    textfile.write(path, b"old 1\n")
    with path.open("rb") as reader:
        textfile.write(path, b"new 2\n")
        assert (reader.read(), path.read_bytes()) == (b"old 1\n", b"new 2\n")
    assert list(tmp_path.iterdir()) == [path]


def test_others_may_read_it_whatever_the_umask(tmp_path):
    before = os.umask(0o077)
    try:
        textfile.write(tmp_path / "gpumond.prom", b"")
    finally:
        os.umask(before)
    assert (tmp_path / "gpumond.prom").stat().st_mode & 0o777 == 0o644


def test_a_link_in_the_drafts_place_is_not_followed(tmp_path):
    (tmp_path / "precious").write_text("kept")
    (tmp_path / ".gpumond.prom.tmp").symlink_to(tmp_path / "precious")
    textfile.write(tmp_path / "gpumond.prom", b"new 2\n")
    assert (tmp_path / "precious").read_text() == "kept"


def test_a_failure_leaves_nothing_behind(tmp_path):
    (tmp_path / "gpumond.prom").mkdir()
    with pytest.raises(OSError):
        textfile.write(tmp_path / "gpumond.prom", b"new 2\n")
    assert [path.name for path in tmp_path.iterdir()] == ["gpumond.prom"]
