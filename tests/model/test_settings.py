import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.model.settings import seconds


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 9999))
def test_the_parts_of_a_duration_add_up(hours, minutes, milliseconds):
    expected = 3600 * hours + 60 * minutes + milliseconds / 1000
    assert seconds(f"{hours}h{minutes}m{milliseconds}ms") == pytest.approx(expected)


@given(st.text("0123456789.msdh -+einfa_", max_size=12))
def test_a_duration_is_finite_and_not_negative_or_else_refused(text):
    try:
        assert 0 <= seconds(text) < float("inf")
    except ValueError as error:
        assert "such as 500ms" in str(error)


@pytest.mark.parametrize("text", ["", "s", "-1s", "1e3", "nan", "2 s", "1.2.3s", "1x", "1m30"])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError):
        seconds(text)
