from gpumond.history.recording import traces_beside
from gpumond.profile.files import RecordingFile


def test_no_file_is_ever_overwritten(tmp_path):
    given = tmp_path / "run.jsonl.gz"
    files = [RecordingFile(str(given), "n1", "42", 7) for _ in range(4)]
    for number, file in enumerate(files):
        file.write(bytes([number]))
    assert files[0].path == given
    assert files[1].path.name.startswith("run-42-n1-")
    assert [file.path.read_bytes() for file in files] == [b"\0", b"\1", b"\2", b"\3"]


def test_a_folder_is_made_and_a_nodes_name_stays_a_name(tmp_path):
    path = RecordingFile(f"{tmp_path}/new/", "../n 1", None, 7).path
    assert path.parent == tmp_path / "new"
    assert path.match("gpumond-.._n_1-*-7.jsonl.gz")


def test_a_file_that_cannot_be_made_is_one_warning(tmp_path, capfd):
    file = RecordingFile(f"{tmp_path}/gone/run", "n1", None, 7)
    file.write(b"x")
    assert file.path is None
    assert capfd.readouterr().err.count("No such file or directory") == 1


def test_a_recording_does_not_adopt_the_traces_of_one_that_was_deleted(tmp_path):
    (tmp_path / "run-trace-rank0-5.json.gz").touch()
    path = RecordingFile(str(tmp_path / "run.jsonl.gz"), "n1", None, 7).path
    assert traces_beside(str(path)) == []
