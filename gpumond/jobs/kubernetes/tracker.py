"""Who holds which GPU under Kubernetes: the kubelet says which pod, the API server which job."""

from collections.abc import Sequence

from gpumond.host import cgroups
from gpumond.host.procfs import Procfs, Task
from gpumond.host.slurm_jobs import job_in, job_of_ancestor
from gpumond.jobs.kubernetes import Kubernetes
from gpumond.jobs.kubernetes.api import Api
from gpumond.jobs.kubernetes.holders import UNLISTED_SECONDS, Holder, Holders
from gpumond.jobs.kubernetes.kubelet import Listing
from gpumond.jobs.kubernetes.pods import Pods
from gpumond.jobs.kubernetes.services import Services
from gpumond.jobs.owners import Owners, hold_of
from gpumond.jobs.settings import JobSettings
from gpumond.model.gpu import Gpu
from gpumond.model.job import KUBELET, Allocation, Hold, Job, Mismatch, PodHold
from gpumond.model.workload import is_workload

MAX_MISMATCHES = 16


class KubernetesTracker:
    def __init__(self, settings: JobSettings, pods: Sequence[PodHold]) -> None:
        self._settings, self._procfs = settings, Procfs()
        self._services: Services | None = None
        self._owners, self._holders = Owners(self._job_of), Holders(pods)
        self._job_ids: dict[str, str | None] = {}  # by pod UID
        # For each process on a GPU: its pod's UID, and whether it is in a cgroup of Slurm's.
        self._places: dict[int, tuple[str | None, bool]] = {}
        self._slurm_jobs: dict[str, Job] = {}
        self._answers_since: float | None = None
        self._pending, self.settling = True, False

    def close(self) -> None:
        if self._services:
            self._services.close()
        self._services = None

    def update(self, gpus: Sequence[Gpu], now: float, settings: JobSettings) -> Allocation | None:
        if not (services := self._connect(settings)):
            return None
        (last, problem), (known, api_problem) = services.listing(), services.pods()
        listing, pods, holders = None if problem else last, known or {}, self._holders.by_name
        self.settling = problem is None or (services.has_api and api_problem is None)
        expected = holders or settings.kubernetes.expects_kubelet()
        if problem and last is None and not expected:  # a kubelet has left its socket behind
            return None
        self._holders.update(listing, pods, api_problem == "", settings.slurm.cgroupfs, now)
        uuids, slice_problem = None, None
        if any(device.claimed for holder in holders.values() for device in holder.devices):
            uuids, slice_problem = services.uuids()
            self.settling |= slice_problem is None

        used = self._used_by_pod(gpus)
        unknown = {i for one in holders.values() for i in one.resolve(gpus, uuids or {}, used)}
        self._holders.name_jobs(pods, services.has_api, now)
        uids = self._follow_processes(gpus, pods, used, now)

        lists_all = self._lists_all(listing, None if api_problem else known, now)
        named = all(one.confirmed and (one.job_id or one.runs_slurm) for one in holders.values())
        self._pending &= not (lists_all and named)
        slurm = any(one.runs_slurm for one in holders.values())
        complete = lists_all and named and not unknown and not slurm
        if listing and known == {}:
            api_problem = f"the API server has no pod on a node {services.node!a}; set node-name"
        problems = {"kubelet": problem, "api_server": api_problem}
        if slice_problem and not api_problem:
            problems["api_server"] = slice_problem
        texts = (f"no GPU matches the kubelet's device {one!a}" for one in sorted(unknown))
        mismatches = tuple(map(Mismatch, texts)) if gpus and not self.settling else ()
        return Allocation(
            self._jobs(),
            self._owners.by_pid,
            "kubernetes",
            complete and all(self._job_ids.get(uid) for uid in used),
            mismatches=mismatches[:MAX_MISMATCHES],
            cgroups=self._folders(uids),
            private=True,
            pods=self._pod_holds(),
            services={name: text for name, text in problems.items() if text is not None},
            pending=self._pending,
        )

    def _connect(self, new: JobSettings) -> Services | None:
        old = self._settings
        if (old.kubernetes, old.node_name) != (new.kubernetes, new.node_name):
            self.close()
        self._settings, self._procfs.root, self.settling = new, new.slurm.procfs, False
        if not self._services and new.kubernetes.socket:
            self._services = Services(
                Api(new.kubernetes), Kubernetes(new).node(), new.kubernetes.socket
            )
        return self._services

    def _lists_all(self, listing: Listing | None, pods: Pods | None, now: float) -> bool:
        """Whether the kubelet is past the empty and partial lists that follow its restart."""
        if listing is None:
            self._answers_since = None
            return False
        if self._answers_since is None:
            self._answers_since = now
        running = {n for n, pod in (pods or {}).items() if pod.phase == "Running"}
        agrees = bool(running) and running <= listing.keys()
        return agrees or now - self._answers_since >= UNLISTED_SECONDS

    def _used_by_pod(self, gpus: Sequence[Gpu]) -> dict[str, set[Hold]]:
        """What each pod's processes have open, by its UID."""
        before, self._places = self._places, {}
        used: dict[str, set[Hold]] = {}
        for gpu in gpus:
            for process in gpu.processes or ():
                if not (place := before.get(process.pid)):
                    membership = self._procfs.cgroups(process.pid)
                    place = cgroups.pod_in(membership), bool(job_in(membership))
                uid, _ = self._places[process.pid] = place
                owner = self._owners.by_pid.get(process.pid)
                if uid and not (owner and owner.infrastructure):
                    used.setdefault(uid, set()).add(hold_of(gpu, process))
        return used

    def _follow_processes(
        self, gpus: Sequence[Gpu], pods: Pods, used: dict[str, set[Hold]], now: float
    ) -> dict[str, Holder]:
        """Returns the holders by their UIDs."""
        holders = self._holders.by_name.values()
        uids = {holder.uid: holder for holder in holders if holder.uid}
        self._job_ids = {pod.uid: pod.job_id(name) for name, pod in pods.items()}
        # The kubelet gives no UIDs. Without the API server, a pod is known by the GPUs it uses.
        for uid in used.keys() - self._job_ids.keys() - uids.keys():
            fitting = [one for one in holders if not one.uid and used[uid] <= one.all_holds()]
            if len(fitting) == 1:
                uids[uid] = fitting[0]
        for uid, holder in uids.items():
            holder.runs_slurm |= (uid, True) in self._places.values()
        self._job_ids |= {uid: holder.job_id for uid, holder in uids.items()}
        self._owners.update(gpus, now, self._settings.slurm, self._job_ids)
        # Slurm is not asked from outside its pod, so its jobs hold what they have opened.
        before, self._slurm_jobs = self._slurm_jobs, {}
        for job in self._owners.jobs.values():
            if not is_workload(job.id):
                holds = _sorted({*job.holds, *before.get(job.id, job).holds})
                self._slurm_jobs[job.id] = job._replace(holds=holds)
        return uids

    def _job_of(self, lineage: list[Task], _: set[int]) -> str | None:
        """Only a privileged pod can make cgroups, but any can name a process slurmstepd."""
        membership = self._procfs.cgroups(lineage[0].pid)
        if not (uid := cgroups.pod_in(membership)):
            return None
        slurm_job = job_in(membership)
        if slurm_job and slurm_job.isdecimal():
            return slurm_job
        holders = self._holders.by_name.values()
        if slurm_job or any(one.uid == uid and one.runs_slurm for one in holders):
            return job_of_ancestor(lineage, self._procfs)
        return self._job_ids.get(uid)

    def _jobs(self) -> tuple[Job, ...]:
        jobs = dict(self._slurm_jobs)
        # One confirmed pod keeps the whole job, since the kubelet's list may be partial.
        running = {one.job_id for one in self._holders.by_name.values() if one.confirmed}
        for name, holder in self._holders.by_name.items():
            if holder.job_id and holder.job_id in running and not holder.runs_slurm:
                new = Job(holder.job_id, account=name.namespace, source=KUBELET, run=holder.run)
                job = jobs.get(new.id, new)
                jobs[job.id] = job._replace(holds=_sorted({*job.holds, *holder.all_holds()}))
        return tuple(job for _, job in sorted(jobs.items()))

    def _folders(self, uids: dict[str, Holder]) -> dict[str, tuple[str, ...]]:
        folders: dict[str, tuple[str, ...]] = {}
        for uid, holder in uids.items():
            folder = holder.folder or cgroups.pod_folder(self._settings.slurm.cgroupfs, uid)
            if holder.job_id and folder:
                folders[holder.job_id] = *folders.get(holder.job_id, ()), folder
        return folders

    def _pod_holds(self) -> tuple[PodHold, ...]:
        return tuple(
            PodHold(hold, holder.job_id, *name, container, holder.uid, holder.run)
            for name, holder in sorted(self._holders.by_name.items())
            for container, holds in sorted(holder.holds.items())
            for hold in _sorted(holds)
        )


def _sorted(holds: set[Hold]) -> tuple[Hold, ...]:
    return tuple(sorted(holds, key=lambda hold: (hold.gpu, hold.mig_uuid or "")))
