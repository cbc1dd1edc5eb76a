"""Runs composed from a real H200's readings get the advice that their flaw calls for."""

import pytest

from gpumond.traces.formats import read_traces
from tests.support.runs import GPM, kinds, play, report_of
from tests.support.traces import BF16, LOADER, PAGEABLE, event, write_trace

GIB = 2**30
MEMORY, LIMIT = "memory_activity_ratio", "power_limit_watts"
MISSING = pytest.mark.parametrize(
    "without", [(), GPM, (*GPM, MEMORY, LIMIT)], ids=["all", "no-gpm", "power-only"]
)


def imports(seconds=8):
    return play("idle-no-process", seconds)


def blips(seconds):
    """Compilation: a kernel now and then."""
    return (play("hang-asleep", 3.6) + play("gemm", 0.4)) * (seconds // 4)


@MISSING
@pytest.mark.parametrize("part", ["gpt-healthy", "resnet-healthy", "gemm", "memory-bound"])
def test_a_healthy_run_gets_none(part, without):
    report = report_of(imports() + play(part, 12, without))
    assert kinds(report) == []
    assert report["verdict"]["text"].startswith("No stall")
    assert report["verdict"]["state"] == ("unknown" if report["unchecked"] else "fine")


@pytest.mark.parametrize(
    "run",
    [
        imports(20) + blips(60) + play("resnet-healthy", 10),
        blips(8) + play("resnet-healthy", 15) + blips(8),
        (play("gpt-healthy", 60) + play("hang-asleep", 35)) * 3,
        play("gpt-healthy", 100) + play("resnet-healthy", 100),
    ],
    ids=["long-start", "both-ends", "checkpoints", "lighter-work"],
)
def test_start_up_pauses_and_a_change_of_work_are_no_flaw(run):
    report = report_of(run)
    assert kinds(report) == []
    assert not report["total"]["waiting_seconds"]


@MISSING
@pytest.mark.parametrize(
    ("part", "lost"), [("gpt-stalled-3", 0.76), ("resnet-stalled-1", 0.5), ("bursty", 0.67)]
)
def test_a_stalling_host_starves_the_gpu(part, lost, without):
    (advice,) = report_of(imports() + play(part, 40, without))["advice"]
    assert (advice["kind"], advice["title"]) == ("host_bound", "The GPUs are often idle")
    assert advice["seconds_at_stake"] == pytest.approx(40 * lost, rel=0.15)


def test_a_sparse_log_shows_starving_too():
    assert kinds(report_of(play("gpt-stalled-1", 3600), every=301)) == ["host_bound"]


@pytest.mark.parametrize("without", [(), GPM])
def test_tiny_kernels_call_for_a_larger_batch_if_it_fits(without):
    assert kinds(report_of(play("launch-bound", 20, without))) == ["larger_batch"]
    full = play("launch-bound", 20, without, memory_used_bytes=130 * GIB)
    assert kinds(report_of(full)) == ["small_kernels"]


def test_arithmetic_without_tensor_cores():
    assert kinds(report_of(play("gemm", 20, tensor_activity_ratio=0))) == ["tensor_cores"]


def test_copies_count_only_while_the_cores_wait_for_them():
    inflow = {"pcie_receive_bytes_per_second": 9 * GIB}
    assert kinds(report_of(play("gpt-stalled-3", 20, **inflow))) == ["host_copies"]
    assert kinds(report_of(play("gpt-healthy", 20, **inflow))) == []


def test_tensor_parallel_inference_over_pcie_is_healthy():
    traffic = {f"pcie_{way}_bytes_per_second": 8 * GIB for way in ("receive", "transmit")}
    gpu = play("gpt-waiting-3", 30, power_watts=196, memory_activity_ratio=0.04, **traffic)
    assert kinds(report_of(gpu, gpu)) == []


def test_what_a_collective_receives_from_the_network_is_no_copy():
    gpu = play("gpt-healthy", 30, pcie_receive_bytes_per_second=6 * GIB, sm_activity_ratio=0.4)
    assert kinds(report_of(gpu, gpu)) == []


@pytest.mark.parametrize("without", [(), (LIMIT,)])
def test_a_pipelines_lighter_stage_is_healthy(without):
    end = play("gpt-healthy", 30, without, utilization_ratio=0.68, power_watts=620)
    middle = play("gpt-healthy", 30, without, power_watts=635)
    assert kinds(report_of(end, middle, middle, end)) == []


def test_advice_is_ranked_by_the_time_at_stake():
    report = report_of(imports(30), play("gpt-stalled-1", 30), imports(30))
    assert kinds(report) == ["fewer_gpus", "host_bound"]
    assert [gpu["index"] for gpu in report["advice"][0]["gpus"]] == [0, 2]
    assert report["advice"][0]["seconds_at_stake"] == pytest.approx(60, abs=1)


def test_a_replica_that_finishes_early_is_not_spare():
    assert kinds(report_of(play("gpt-healthy", 30) + imports(30), play("gpt-healthy", 60))) == []


@pytest.mark.parametrize("seconds", [30, 240])
@pytest.mark.parametrize("part", ["gpt-stalled-1", "gpt-healthy"])
def test_one_rank_holds_the_rest_up(part, seconds):
    waiter = play("gpt-waiting-1", seconds)
    (advice,) = report_of(waiter, waiter, play(part, seconds), every=2)["advice"]
    assert advice["title"] == "GPU 2 holds the rest up"
    assert advice["seconds_at_stake"] == pytest.approx(seconds, rel=0.3)
    assert ("line_profiler" in advice["action"]) == (part == "gpt-stalled-1")


@pytest.mark.parametrize("before", ["gpt-healthy", "gpt-stalled-1"])
def test_a_hung_run_is_about_the_hang_with_all_of_its_time_at_stake(before):
    start = play(before, 600)
    spinning, asleep = (start + play(part, 420) for part in ("hang-spinning", "hang-asleep"))
    report = report_of(spinning, spinning, asleep, every=10)
    (advice,) = report["advice"]
    assert (report["verdict"]["text"], advice["kind"]) == ("The job hung", "hang")
    assert advice["seconds_at_stake"] == pytest.approx(3 * 420, rel=0.05)
    assert "the rank on GPU 2" in advice["action"]


def test_hangs_that_recur_are_not_told_again_as_an_imbalance():
    work = play("gpt-healthy", 20)
    gpus = [(work + play(part, 580)) * 3 for part in ("hang-spinning", "hang-asleep")]
    report = report_of(*gpus, every=25)
    assert kinds(report) == ["hang"]
    assert [f["kind"] for f in report["findings"] if f["kind"] != "idle_allocation"] == ["hang"] * 3


def test_a_hang_that_a_long_run_came_out_of_hides_no_other_advice():
    starved = play("gpt-stalled-1", 2400)
    gpu = starved + play("hang-spinning", 400) + starved
    assert kinds(report_of(gpu, gpu, every=26)) == ["hang", "host_bound"]


def test_advice_names_its_phase():
    run = imports() + play("gpt-healthy", 20) + play("gpt-stalled-3", 20)
    (advice,) = report_of(run, phases=[("train", 8), ("eval", 28)])["advice"]
    assert (advice["kind"], advice["phases"]) == ("host_bound", ("eval",))


def test_a_long_wait_before_the_work_is_worth_a_word():
    (advice,) = report_of(imports(600) + play("gpt-healthy", 300), every=10)["advice"]
    assert advice["kind"] == "long_idle"
    assert advice["seconds_at_stake"] == pytest.approx(600, abs=5)


@pytest.mark.parametrize(
    ("run", "state", "reason"),
    [
        (imports(), "unused", "torch.cuda.is_available"),
        (play("hang-asleep", 8), "unused", "took GPU memory"),
        (imports() + play("gpt-stalled-1", 2), "unknown", "Too little"),
        (play("gemm", 8, ["utilization_ratio"]), "unknown", "no utilization"),
        (imports(0.2), "unknown", "Too few readings"),
    ],
    ids=["untouched", "loaded", "brief", "mig", "one-reading"],
)
def test_a_run_with_nothing_to_judge_says_why(run, state, reason):
    report = report_of(run)
    assert (kinds(report), report["verdict"]["state"]) == ([], state)
    assert reason in str(report["verdict"])


@pytest.mark.parametrize(
    ("category", "state"), [("kernel", "unknown"), ("cpu_op", "unused")], ids=["gpu", "cpu-only"]
)
def test_kernels_that_fell_between_the_readings_count_as_use(tmp_path, category, state):
    trace = read_traces([write_trace(tmp_path, event(category, "aten::mm", 0, 400))])
    assert report_of(imports(), trace=trace)["verdict"]["state"] == state


@pytest.mark.parametrize(
    ("part", "first", "expected"),
    [
        ("gpt-healthy", event("gpu_memcpy", PAGEABLE, 0, 600), ["host_copies"]),
        ("gpt-stalled-1", event("gpu_memcpy", PAGEABLE, 0, 600), ["host_copies"]),
        ("gpt-healthy", event("kernel", "ampere_sgemm_64x64_nn", 0, 600), ["tensor_cores"]),
        ("launch-bound", event("user_annotation", LOADER, 0, 600), ["input_pipeline"]),
        ("gpt-stalled-1", event("user_annotation", LOADER, 0, 600), ["input_pipeline"]),
        ("gpt-stalled-1", event("user_annotation", LOADER, 590, 10), ["host_bound"]),
        ("gpt-healthy", event("user_annotation", LOADER, 0, 600), []),  # the first batch only
    ],
)
def test_a_trace_shows_what_readings_cannot(tmp_path, part, first, expected):
    trace = read_traces([write_trace(tmp_path, first, event("kernel", BF16, 600, 400))])
    assert kinds(report_of(play(part, 15, GPM), trace=trace)) == expected


def test_a_brief_holdup_does_not_hide_what_the_rest_of_the_run_suffers_from():
    starved = play("gpt-stalled-1", 900)
    waiter = play("gpt-waiting-1", 200) + starved
    report = report_of(waiter, waiter, starved + starved[:1000], every=4)
    assert kinds(report) == ["host_bound", "slow_rank"]


def test_a_lone_gpu_that_may_be_waiting_is_not_called_fine():
    report = report_of(play("gpt-waiting-3", 30))
    assert (kinds(report), report["verdict"]["state"]) == (["outside_wait"], "problem")
