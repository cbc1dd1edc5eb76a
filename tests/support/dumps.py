"""Flight Recorder dumps, in the shape that PyTorch gives them."""

import pickle

START = 1.7e9
C10D = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"


class Job:
    def __init__(self, size, backend="nccl", start=START, **groups):
        self.backend, self.time = backend, start
        self.groups = {"0": list(range(size))}
        self.groups |= {name.lstrip("g"): ranks for name, ranks in groups.items()}
        self.entries = {rank: [] for rank in range(size)}
        self.counts = {rank: {} for rank in range(size)}
        self.status = {rank: {} for rank in range(size)}
        for _ in range(3):
            for name, ranks in self.groups.items():
                self.call(ranks, group=name, done=True, line=10)

    def call(self, ranks, name="all_reduce", group="0", *, done=False, line=31, **fields):
        self.time += 0.01
        transfer = fields.pop("transfer", name[:4] in ("send", "recv"))
        step = fields.pop("step", 1)
        for rank in ranks:
            counts = self.counts[rank].setdefault(group, [0, 0])
            counts[transfer] += step
            local_id = [g for g, members in self.groups.items() if rank in members].index(group)
            status = self.status[rank].setdefault(str(local_id), {"last_completed_collective": -1})
            status["last_enqueued_collective"] = counts[transfer]
            if done:
                status["last_completed_collective"] = counts[transfer]
            entry = {
                "record_id": len(self.entries[rank]),
                "pg_id": local_id,
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "collective_seq_id": counts[0],
                "p2p_seq_id": counts[1],
                "profiling_name": f"{self.backend}:{name}",
                "time_created_ns": int(self.time * 1e9),
                "input_sizes": [[4]],
                "input_dtypes": ["Float"],
                "state": "completed" if done and self.backend == "nccl" else "scheduled",
                "retired": done,
                "timeout_ms": 600_000,
                "frames": [
                    {"name": name, "filename": C10D, "line": 3000},
                    {"name": "step", "filename": "/home/a/train.py", "line": line},
                ],
            }
            self.entries[rank].append(entry | fields)
        return self

    def dump(self, rank, keep=2000, only_active=False):
        config = {
            name: {"name": name, "desc": "", "ranks": str(ranks)}
            for name, ranks in self.groups.items()
            if rank in ranks
        }
        if self.backend == "gloo":
            config = {"": {"name": "", "desc": "", "ranks": str(self.groups["0"])}}
        entries = self.entries[rank][-keep:]
        return {
            "version": "2.10",
            "pg_config": config,
            "pg_status": self.status[rank],
            "entries": [e for e in entries if not (only_active and e["state"] == "completed")],
        }

    def write(self, folder, ranks=None, **options):
        folder.mkdir(exist_ok=True)
        for rank in self.entries if ranks is None else ranks:
            (folder / f"trace_{rank}").write_bytes(pickle.dumps(self.dump(rank, **options), 2))
        return folder
