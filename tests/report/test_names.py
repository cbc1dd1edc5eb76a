import pytest

from gpumond.history.runs.names import MAX_FILE_NAME, short_names

DEEP = "/scratch/projects/language-models/2026"


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["a/gpu.csv", "b/x.csv"], ["a/gpu.csv", "b/x.csv"]),
        ([f"{DEEP}/a.csv", f"{DEEP}/b/b.csv"], ["a.csv", "b.csv"]),
        ([f"{DEEP}/{node}/logs/gpu.csv" for node in "ab"], ["a/gpu.csv", "b/gpu.csv"]),
        ([f"{DEEP}/n{n}/nvidia-smi-of-the-long-run.csv" for n in (1, 2)], ["n1", "n2"]),
        ([f"nvidia-smi-of-the-long-run-node-{n}.csv" for n in (1, 2)], ["node-1", "node-2"]),
    ],
)
def test_a_short_name_keeps_what_tells_files_apart(paths, names):
    assert short_names(paths) == dict(zip(paths, names, strict=True))


def test_names_are_short_and_distinct_where_no_word_tells_them_apart():
    names = short_names("a" * length for length in range(50, 1050)).values()
    assert len({*names}) == 1000
    assert max(map(len, names)) <= MAX_FILE_NAME
