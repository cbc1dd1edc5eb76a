"""What `fleet` says of its data, and of the GPUs that are suspects again and again."""

from collections.abc import Iterator

from gpumond.analysis.fleet.capacity import is_whole, metered_share, seen_share
from gpumond.analysis.fleet.suspects import RepeatSuspect, owner, users
from gpumond.analysis.fleet.waste import flops_share
from gpumond.history.prometheus.fleet import Fleet
from gpumond.model.text import abridged, count, span
from gpumond.wording.names import NOT_IN_PROMETHEUS
from gpumond.wording.unchecked import IMPOSSIBLE_VALUES

_MOST = 0.9  # of jobs' time. FLOP utilization is sampled, and not in a job's first minutes


def reason(gpu: RepeatSuspect) -> str:
    card, host = gpu.blamed["card"], gpu.blamed["host"]
    own = card + gpu.blamed["unexplained"]
    noun = "user" if any(job.user for job in own) else "namespace"
    whose = count(len(users(own)), noun) if users(own) else "hidden users"
    slow = f"It was the slow one in {count(len(own), 'job')} of {whose}"
    match gpu.ground:
        case "own_readings":
            return f"{slow}, and in {len(card)} its own clock or link was down."
        case "beyond_chance":
            return f"{slow}, and neither their hosts nor their code explain it."
        case "late_hosts":
            causes = ", ".join(gpu.host_causes)
            return f"In {count(len(host), 'job')} its rank was late on the host: {causes}."
        case "same_index":
            index = gpu.place.gpu
            return f"Such jobs wait for GPU {index} on other nodes too, so it follows the code."
        case "few_jobs":
            return f"{slow}, which may be chance."
    why = "Their code may be the cause" if users(own) else "They may all be one user's"
    return f"{slow}. {why}; try another job on it."


def notes(fleet: Fleet) -> Iterator[str]:
    steps, nodes = fleet.coverage, len(fleet.nodes.scrapes)
    seen = [n for n, step in enumerate(steps) if step.nodes]
    if seen and len(seen) < len(steps):
        parts = {
            "the first {}": steps[: seen[0]],
            "{} in between": [step for step in steps[seen[0] : seen[-1]] if not step.nodes],
            "the last {}": steps[seen[-1] + 1 :],
        }
        missing = [
            words.format(span(sum(step.seconds for step in part)))
            for words, part in parts.items()
            if part
        ]
        yield (
            f"The data covers only about {span(sum(steps[n].seconds for n in seen))} of the "
            f"{span(fleet.end - fleet.start)} asked for. There is none for {' or '.join(missing)}."
        )
    if short := [step for step in steps if 0 < step.nodes < nodes]:
        yield (
            f"For about {span(sum(step.seconds for step in short))} some nodes gave no data: at "
            f"worst only {min(step.nodes for step in short)} of {nodes} did."
        )
    yield from _unmeasured(fleet)
    if unaccounted := len(fleet.unaccounted):
        yield (
            f"Jobs held GPUs on {count(unaccounted, 'node')} with no accounts, so their time "
            "is left out. Is `accounting` in metrics.drop there?"
        )
    if nameless := sum(not owner(job) for job in fleet.jobs):
        yield f"Prometheus has no user's name for {count(nameless, 'job')}. {NOT_IN_PROMETHEUS}"
    if incomplete := len(fleet.incomplete):
        yield (
            f"Some of the jobs' counters are missing for {count(incomplete, 'node')}. Time "
            "that the others do not explain is unknown. Does a relabeling rule drop them?"
        )
    if fleet.client.impossible:
        yield IMPOSSIBLE_VALUES
    if doubled := fleet.nodes.doubled():
        yield f"{count(doubled, 'node')} had more than one target; each counts once."
    yield from (f"The answers may be partial: {why}" for why in fleet.client.warnings)


def _unmeasured(fleet: Fleet) -> Iterator[str]:
    if silent := sorted(instance for _, instance in fleet.silent):
        yield (
            f"The capacity lacks {count(len(silent), 'target')} that never listed any GPUs: "
            f"{abridged(silent)}."
        )
    if not (fleet.has_past or fleet.coverage[0].nodes):
        yield "The capacity counts from where the data begins."
    if unwatched := len(fleet.cards.unwatched):
        yield f"XIDs of {count(unwatched, 'GPU')} may be missing: at times they were not watched."
    if 0 < (share := metered_share(fleet)) < 1:
        yield f"The energy is that of the {int(100 * share)}% of the GPUs that reported it."
    if 0 < (share := flops_share(fleet.jobs)) < _MOST:
        yield f"FLOP utilization was measured for only {share:.0%} of the time that jobs held."


def comparison_notes(fleet: Fleet, before: Fleet | None) -> Iterator[str]:
    none = "No change from the period before is given"
    if not before:
        yield f"{none}: Prometheus has no data for it."
        return
    for period, which in (before, "that"), (fleet, "this"):
        if not is_whole(period):
            share = f"data for only {int(100 * seen_share(period))}% of its GPU time"
            lack = "jobs with no accounts" if period.unaccounted else share
            yield f"{none}: {which} period has {lack}."
            break
    if gone := sorted(name for _, name in before.nodes.scrapes.keys() - fleet.nodes.scrapes.keys()):
        yield f"No longer scraped, and so not in the capacity: {abridged(gone)}."
