from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.analysis.run.summary import Summary
from gpumond.model.errors import UserError
from gpumond.traces.formats import read_traces
from gpumond.views.report.document import document
from gpumond.views.report.text import full
from tests.support.traces import BF16, LOADER, PAGEABLE, event, write_trace


def test_tables_have_share_calls_mean_and_extremes(tmp_path):
    path = write_trace(
        tmp_path,
        event("kernel", "relu", 0, 100),
        event("kernel", BF16, 100, 200),
        event("kernel", BF16, 300, 700),
        event("gpu_memset", "Memset (Device)", 1000, 5),
        event("cuda_runtime", "cudaLaunchKernel", 0, 30),
        event("cuda_driver", "cuLaunchKernel", 40, 10),
        event("cpu_op", "aten::mm", 0, 9999),
        event("gpu_user_annotation", "ProfilerStep#1", 0, 9999),
    )
    tables = document(Summary(), read_traces([path]))["trace"]
    assert tables["kernels"][0] == pytest.approx(
        {
            "name": BF16,
            "time_ratio": 0.9,
            "seconds": 900e-6,
            "calls": 2,
            "mean_seconds": 450e-6,
            "min_seconds": 200e-6,
            "max_seconds": 700e-6,
        }
    )
    assert {table: [row["name"] for row in rows] for table, rows in tables.items()} == {
        "kernels": [BF16, "relu"],
        "copies": ["Memset (Device)"],
        "api_calls": ["cudaLaunchKernel", "cuLaunchKernel"],
    }


def test_only_time_that_no_kernel_covers_is_lost(tmp_path):
    path = write_trace(
        tmp_path,
        event("user_annotation", LOADER, 0, 300, device=4711),
        event("gpu_memcpy", PAGEABLE, 200, 400),
        event("kernel", BF16, 500, 500),
        event("kernel", "on another stream", 600, 100),
        event("gpu_memcpy", PAGEABLE, 700, 200),
    )
    trace = read_traces([path])
    assert (trace.loader_share, trace.upload_share) == pytest.approx((0.2, 0.3))


@pytest.mark.parametrize(
    ("name", "major", "share"),
    [
        ("ampere_sgemm_128x64_nn", 8, 1),
        ("maxwell_sgemm_128x64_nn", 6, 0),
        ("sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_nchwkcrs_nchw_g1_ffma_aligna4", 9, 1),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_nn_align1>(Params)", 9, 1),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_128x128_tn_align4>(Params)", 9, 0),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", 9, 0),
        (BF16, 9, 0),
    ],
)
def test_fp32_matrix_kernels_are_known_by_name(tmp_path, name, major, share):
    path = write_trace(tmp_path, event("kernel", name, 0, 10), major=major)
    assert read_traces([path]).fp32_matrix_share == share


@pytest.mark.parametrize(
    ("start", "length"), [(0, 0), (0, 50), (0, 6e12), (6e12, 6e12), (6e12, -1), (None, 5)]
)
def test_a_flawed_time_is_counted_and_stretches_nothing(tmp_path, start, length):
    events = event("kernel", BF16, start, length), event("kernel", BF16, 6e12, 100)
    trace = read_traces([write_trace(tmp_path, *events)])
    assert (trace.skipped, trace.seconds, trace.tables["kernels"][0].calls) == (1, 100e-6, 1)


def test_launches_of_all_ranks_are_in_order(tmp_path):
    kernel = event("kernel", BF16, 1300, 20, stream=7, grid=[4, 2, 1], block=[128, 1, 1])
    copy = event("gpu_memcpy", PAGEABLE, 100, 50, stream=9, bytes=2048)
    paths = [
        write_trace(tmp_path, kernel, rank=0),
        write_trace(tmp_path, copy, rank=1, baseTimeNanoseconds=1_000_000),
    ]
    lines = full(document(Summary(), read_traces(paths, launches=True))).splitlines()
    assert [" ".join(line.split()) for line in lines[-2:]] == [
        f"0.000 ms 50.000 us - - 9 2.0 KiB 1 {PAGEABLE}",
        f"0.200 ms 20.000 us (4 2 1) (128 1 1) 7 - 0 {BF16}",
    ]


ODD = st.sampled_from([None, -1, 0, 1e-320, 3, "7", "x", [], {}, float("nan"), 1e17, 10**400])
EVENTS = st.builds(
    event,
    st.sampled_from(["kernel", "gpu_memcpy", "cuda_runtime", "user_annotation", None]),
    st.sampled_from(["sgemm", PAGEABLE, LOADER, "\x1b[2J\ud800", 5]),
    ODD,
    ODD,
    ODD,
)


@given(st.lists(EVENTS | ODD, max_size=6))
def test_odd_events_give_a_report_or_a_message(tmp_path_factory, events):
    with suppress(UserError):
        trace = read_traces([write_trace(tmp_path_factory.getbasetemp(), *events)], launches=True)
        text = full(document(Summary(), trace))
        assert text.replace("\n", "").isprintable()
        assert "nan" not in text


def test_begin_and_end_events_nest_and_a_lone_one_is_counted(tmp_path):
    def mark(phase, time, **more):
        return {"ph": phase, "ts": time, "pid": 0, "tid": 7, **more}

    path = write_trace(
        tmp_path,
        mark("E", 5),
        mark("B", 10, cat="gpu_user_annotation", name="forward"),
        mark("B", 20, cat="kernel", name=BF16),
        mark("E", 50),
        mark("E", 90),
        mark("B", 95, cat="kernel", name=BF16),
    )
    trace = read_traces([path])
    assert (trace.skipped, trace.ranks[0].compute) == (2, pytest.approx(30e-6))
