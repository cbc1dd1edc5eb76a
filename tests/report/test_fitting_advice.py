"""Advice asks for nothing that the card lacks, or that the program already does."""

import pytest

from gpumond.analysis.run.summary import Summary
from gpumond.traces.formats import read_traces
from gpumond.views.report.document import document
from tests.support.runs import play, source, summary_of
from tests.support.traces import BF16, PAGEABLE, event, write_trace

PINNED = "Memcpy HtoD (Pinned -> Device)"
CARDS = [
    ("Tesla V100-SXM2-32GB", 7, "fp16"),
    ("Tesla T4", 7, "fp16"),
    ("Quadro RTX 5000", 7, "fp16"),
    ("NVIDIA RTX 5000 Ada Generation", 8, "bf16"),
    ("NVIDIA A100-SXM4-80GB", 8, "bf16"),
    ("NVIDIA GeForce GTX 1660 SUPER", 7, None),
    ("NVIDIA T1000 8GB", 7, None),
    ("Tesla P100-PCIE-16GB", 6, None),
    ("AMD Instinct MI250X", 9, "half"),
]


def precision(advice):
    """The word that follows "run it in"."""
    return next((each["action"].partition("run it in ")[2].split()[0] for each in advice), None)


def of_trace(folder, *events, **more):
    return document(Summary(), read_traces([write_trace(folder, *events, **more)]))["advice"]


@pytest.mark.parametrize(("model", "major", "expected"), CARDS)
def test_tensor_cores(tmp_path, model, major, expected):
    screen = {"id": 1, "name": "Quadro P400", "computeMajor": 6}
    cards = [{"id": 0, "name": model, "computeMajor": major}, screen]
    kernel = event("kernel", "sgemm_128x64_nn", 1, 100)
    assert precision(of_trace(tmp_path, kernel, deviceProperties=cards)) == expected
    summary = summary_of(source(play("gemm", 20, tensor_activity_ratio=0)))
    (gpu,) = summary.gpus
    gpu.ref = gpu.ref._replace(card=gpu.ref.card._replace(model=model))
    assert precision(document(summary)["advice"]) == expected


@pytest.mark.parametrize(("name", "expected"), [("volta_sgemm", "fp16"), ("maxwell_sgemm", None)])
def test_kernels_tell_the_card_where_the_trace_does_not(tmp_path, name, expected):
    kernel = event("kernel", name, 1, 100)
    assert precision(of_trace(tmp_path, kernel, deviceProperties=[])) == expected


@pytest.mark.parametrize(("pageable", "pin"), [(10, False), (300, True), (590, True)])
def test_only_pageable_copies_are_to_be_pinned(tmp_path, pageable, pin):
    (advice,) = of_trace(
        tmp_path,
        event("gpu_memcpy", PAGEABLE, 1, pageable),
        event("gpu_memcpy", PINNED, 1 + pageable, 600 - pageable),
        event("kernel", BF16, 601, 400),
    )
    assert (advice["kind"], "pin" in advice["action"]) == ("host_copies", pin)
