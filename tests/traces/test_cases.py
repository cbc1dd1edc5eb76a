"""Small traces and dumps that once got a wrong answer."""

from pathlib import Path

import pytest

from gpumond.cli.main import main

CASES = Path(__file__).parents[1] / "data" / "traces"


@pytest.mark.parametrize(
    ("case", "right", "wrong"),
    [
        ("late-multimem", "Rank 2 holds the rest up", "No rank is named"),
        ("v100-fp32", "run it in fp16", "bf16"),
        ("trace-begin-end.json", "80% 80.0 ms 3% 3.0 ms 0% 0.0 ms 17% 17.0 ms", "97%"),
        ("flight-pid-names", "Rank 2 missed all_reduce #4", "There is no dump"),
        ("flight-group-made-again", "Rank 2 missed all_reduce #11", "went on"),
        ("flight-timed-out", "Ranks 0, 1 gave up in all_reduce #11", "went on"),
    ],
)
def test_the_report(capsys, case, right, wrong):
    assert main(["report", str(CASES / case)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert right in text and wrong not in text
