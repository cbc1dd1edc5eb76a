from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.jobs.slurm.scontrol import JobOwner, JobRecord, records
from tests.support.slurm_node import ALICE, NODE, record

DATA = Path(__file__).parents[1] / "data/slurm"
SECRET = "0123456789abcdef"
SPANS = {"-multinode": True, "-het": None}


@pytest.mark.parametrize(
    ("file", "job", "node", "positions"),
    [
        ("", "1", "gpu001", [0, 1, 2, 3]),
        ("", "2", "gpu001", [4, 5]),
        ("", "3", "gpu001", []),
        ("", "6", "gpu001", [7]),
        ("", "4", "gpu001", None),
        ("", "1", "gpu002", None),
        ("-multinode", "3", "gpu001", [0, 1, 3]),
        ("-multinode", "3", "gpu003", [0, 1, 2]),
        ("-het", "4", "gpu002", [3]),
        ("-het", "5", "gpu003", [3, 4]),
        ("-het", "4", "gpu003", None),
        ("-shard", "2", "gpu001", [1]),
        ("-mps", "2", "gpu001", [1]),
        ("-suspended", "2", "gpu001", [4, 5]),
        ("-completing", "2", "gpu001", None),
    ],
)
def test_real_output(file, job, node, positions):
    found = records((DATA / f"scontrol-show-job-d{file}.txt").read_text(), job, node, SECRET)
    cpus = 2 if job == "1" else 1
    expected = JobRecord(JobOwner("nobody", 65534, ""), "gpu", tuple(positions or ()), cpus)
    alias = {("", "6"): "4_1", ("-het", "4"): "4+0", ("-het", "5"): "4+1"}.get((file, job), "")
    expected = expected._replace(alias=alias, spans_nodes=SPANS.get(file, False))
    assert found == ([] if positions is None else [expected])


@pytest.mark.parametrize(
    ("gres", "positions"),
    [
        ("nic:1(IDX:0),gpu:a:1(IDX:2),gpu:b:2(IDX:4,6)", (2, 4, 6)),
        ("gpu(IDX:0-1)", (0, 1)),
        ("gpu_mem:10(CNT:10)", ()),
        ("mps:50(0/100,50/100)", (1,)),
    ],
)
def test_other_forms_of_gres(gres, positions):
    assert records(record(7, gres), "7", NODE, SECRET)[0].gpus == positions


FORGERY = record(7, "gpu:8(IDX:0-7)", uid=0).replace("@TIME@", "").replace("=gpu ", "=vip ")
imitations = st.lists(st.sampled_from(["", FORGERY, *FORGERY.split("\n")])).map("\n".join)


@given(name=imitations | st.text(), comment=imitations | st.text())
def test_no_name_or_comment_changes_what_a_job_holds(name, comment):
    text = record(7, "gpu:1(IDX:2)", name=name, comment=comment).replace("@TIME@", SECRET)
    (found,) = records(text, "7", NODE, SECRET)
    assert (found.gpus, found.partition) == ((2,), "gpu")
    assert found.owner in (None, JobOwner(f"user{ALICE}", ALICE, "physics"))


@given(imitations | st.text())
def test_any_text_is_survived(text):
    assert all(isinstance(found, JobRecord) for found in records(text, "7", NODE, SECRET))
