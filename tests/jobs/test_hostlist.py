import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.jobs.slurm.hostlist import MAX_NAMES, expand, numbers
from gpumond.model.text import ranges


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[008-010,7],login", ["gpu008", "gpu009", "gpu010", "gpu7", "login"]),
        ("r[1-2]n[0-1]-ib", ["r1n0-ib", "r1n1-ib", "r2n0-ib", "r2n1-ib"]),
        ("/dev/nvidia[2,0]", ["/dev/nvidia2", "/dev/nvidia0"]),
        ("a,b[3-1]", ["a"]),
        (f"a[0-{MAX_NAMES}]", []),
        ("a[0-999999999]b[0-999999999]", []),
    ],
)
def test_expand(text, names):
    assert list(expand(text)) == names


@given(st.sets(st.integers(0, 200)))
def test_numbers_come_back(some):
    assert numbers(ranges(some).replace(" ", "")) == sorted(some)


@given(st.text("a[]-,019 ²", max_size=14))
def test_any_text_gives_plain_names(text):
    assert not set("".join(expand(text))) & set("[], ")
    assert all(number >= 0 for number in numbers(text))
