import os

import pytest

from gpumond.host.atomic_file import replace_file


def test_a_reader_keeps_the_whole_old_file(tmp_path):
    path = tmp_path / "gpumond.prom"
    replace_file(path, b"old 1\n", 0o644)
    with path.open("rb") as reader:
        replace_file(path, b"new 2\n", 0o644)
        assert (reader.read(), path.read_bytes()) == (b"old 1\n", b"new 2\n")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o644), (0, 0o600)])
def test_the_mode_holds_whatever_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        replace_file(tmp_path / "gpumond.prom", b"", mode)
    finally:
        os.umask(before)
    assert (tmp_path / "gpumond.prom").stat().st_mode & 0o777 == mode


def test_a_link_in_the_drafts_place_is_not_followed(tmp_path):
    (tmp_path / "precious").write_text("kept")
    (tmp_path / ".gpumond.prom.tmp").symlink_to(tmp_path / "precious")
    replace_file(tmp_path / "gpumond.prom", b"new 2\n", 0o644)
    assert (tmp_path / "precious").read_text() == "kept"


def test_a_failure_leaves_nothing_behind(tmp_path):
    (tmp_path / "gpumond.prom").mkdir()
    with pytest.raises(OSError):
        replace_file(tmp_path / "gpumond.prom", b"new 2\n", 0o644)
    assert [path.name for path in tmp_path.iterdir()] == ["gpumond.prom"]
