import gzip
import sqlite3
from contextlib import closing

import pytest

from gpumond.model.errors import UserError
from gpumond.traces.flight.load import looks_like_dump
from gpumond.traces.formats import is_trace, read_traces
from tests.support.traces import BF16, NCCL, PAGEABLE, event, write_trace

NVPROF = """[Adding 50000 elements]
==71== NVPROF is profiling process 71, command: ./add
==71== Profiling result:
            Type  Time(%)      Time     Calls       Avg       Min       Max  Name
 GPU activities:   75.00%  1.50000s         2  750.00ms  500.00ms  1.00000s  add(int, float*)
                   25.00%  500.00ms         1  500.00ms  500.00ms  500.00ms  [CUDA memcpy HtoD]
      API calls:  100.00%  3.0000us         4     750ns     500ns  1.0000us  cudaFree

==71== NVTX result:
==71==       Range "all"
 GPU activities:  100.00%  1.50000s         2  750.00ms  500.00ms  1.00000s  add(int, float*)
"""
OLD_NVPROF = """==71== Profiling result:
Time(%)      Time     Calls       Avg       Min       Max  Name
 75.00%  1.50000s         2  750.00ms  500.00ms  1.00000s  add(int, float*)
 25.00%  500.00ms         1  500.00ms  500.00ms  500.00ms  [CUDA memcpy HtoD]

==71== API calls:
Time(%)      Time     Calls       Avg       Min       Max  Name
100.00%  3.0000us         4     750ns     500ns  1.0000us  cudaFree
"""
NVPROF_CSV = """"Type","Time(%)","Time","Calls","Avg","Min","Max","Name"
,%,s,,ms,us,ms,
"GPU activities",75.0,1.5,2,750.0,500000.0,1000.0,"add(int, float*)"
"GPU activities",25.0,0.5,1,500.0,500000.0,500.0,"[CUDA memcpy HtoD]"
"API calls",100.0,3.0e-06,4,0.00075,0.5,0.001,"cudaFree"
"""
EXPORT = f"""
CREATE TABLE StringIds (id, value);
INSERT INTO StringIds VALUES (1, '{BF16}'), (2, '{NCCL}'), (3, 'cudaMalloc_v3020');
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, globalPid, demangledName);
INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (0, 0, 0, 5 << 24, 1),
    (1000, 9000, 1, 4 << 24, 1), (9000, 11000, 1, 4 << 24, 2),
    (2000, 4000, 0, 5 << 24, 1), (4000, 11000, 0, 5 << 24, 2);
CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY
    (start, end, deviceId, globalPid, copyKind, srcKind, dstKind);
INSERT INTO CUPTI_ACTIVITY_KIND_MEMCPY VALUES (1000, 2000, 0, 5 << 24, 1, 0, 2);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, nameId);
INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (500, 600, (5 << 24) + 5, 3);
CREATE TABLE NVTX_EVENTS (start, end, globalTid, text);
INSERT INTO NVTX_EVENTS VALUES (1000, 11000, (4 << 24) + 4, 'step 1'), (5, NULL, 4 << 24, 'mark');
"""


def database(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA synchronous = OFF; {script}")
    return path


@pytest.mark.parametrize("text", [NVPROF, OLD_NVPROF, NVPROF_CSV], ids=["text", "old", "csv"])
def test_nvprof(tmp_path, text):
    (path := tmp_path / "out").write_text(text)
    assert is_trace(str(path))
    tables = read_traces([str(path)]).tables
    rows = [row for (row,) in tables.values()]
    assert [row.name for row in rows] == ["add(int, float*)", "[CUDA memcpy HtoD]", "cudaFree"]
    figures = [n for r in rows for n in (r.calls, r.seconds, r.min_seconds, r.max_seconds)]
    assert figures == pytest.approx([2, 1.5, 0.5, 1, 1, 0.5, 0.5, 0.5, 4, 3e-6, 5e-7, 1e-6])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_export_of_nsight_has_a_rank_for_each_gpu(tmp_path, pack):
    path = database(tmp_path / "a?b #1", EXPORT)
    path.write_bytes(pack(path.read_bytes()))
    trace = read_traces([str(path)])
    names = [[row.name for row in rows] for rows in trace.tables.values()]
    assert names == [[BF16, NCCL], [PAGEABLE], ["cudaMalloc"]]
    split = [(r.rank, r.device, r.steps, r.compute, r.communication) for r in trace.ranks]
    assert split == [
        (0, "0", None, pytest.approx(2e-6), pytest.approx(7e-6)),
        (1, "1", 1, pytest.approx(8e-6), pytest.approx(2e-6)),
    ]
    assert (trace.skipped, [rank.rank for rank in trace.stragglers.late]) == (1, [1])


def test_a_trace_that_lists_its_process_groups_is_no_dump(tmp_path):
    path = write_trace(tmp_path, distributedInfo={"rank": 0, "pg_config": []})
    assert is_trace(path) and not looks_like_dump(path)


def test_a_cut_off_archive_gives_what_it_holds(tmp_path):
    write_trace(tmp_path, *(event("kernel", BF16, n, 1) for n in range(1, 100)))
    path = tmp_path / "trace.json"
    path.write_bytes(gzip.compress(path.read_bytes(), compresslevel=0)[:-200])
    trace = read_traces([str(path)])
    assert 90 < trace.tables["kernels"][0].calls < 99 and "cut off" in trace.notes[0][1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.nsys-rep", "", "`nsys export --type sqlite .*a.nsys-rep`"),
        ("a.nvvp", "CREATE TABLE StringTable (a)", "`nvprof -i .*a.nvvp --log-file"),
        ("a.db", "CREATE TABLE other (a)", "not an export of Nsight"),
        ("a.sqlite", "SQLite format 3\0" + "x" * 200, "export it again"),
        ("a.txt", "==1== Profiling result:\nNo kernels were profiled.", "summary is not in it"),
        ("a.json", '{"traceEvents": []}', "no CUDA events and no operators"),
        ("a.json", '{"traceEvents": [{"ph', "cut off before"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path, name, content, cause):
    path = tmp_path / name
    database(path, content) if content.startswith("CREATE") else path.write_text(content)
    assert is_trace(str(path))
    with pytest.raises(UserError, match=cause):
        read_traces([str(path)])


@pytest.mark.parametrize("text", ["time,util\n1,2\n", '{"format":"gpumond-recording"}\n', ""])
def test_a_log_is_no_trace(tmp_path, text):
    (path := tmp_path / "trace.json").write_text(text)
    assert not is_trace(str(path))


@pytest.mark.parametrize(
    ("written", "size"), [(8, 8), (8.0, 8), ("8", 8), ("8.0", 8), (8.5, None), (True, None)]
)
def test_a_whole_number_may_be_respelled(tmp_path, written, size):
    job = {"rank": 0, "world_size": written}
    path = write_trace(tmp_path, event("kernel", BF16, 1, 1), distributedInfo=job)
    assert read_traces([path]).world_size == size
