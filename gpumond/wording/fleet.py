"""What `fleet` says of its data, and of the GPUs that are suspects again and again."""

from gpumond.analysis.fleet.suspects import RepeatSuspect
from gpumond.history.prometheus.fleet_model import Fleet
from gpumond.model.text import count, span
from gpumond.wording.names import NOT_IN_PROMETHEUS
from gpumond.wording.prometheus import IMPOSSIBLE_VALUES


def reason(gpu: RepeatSuspect) -> str:
    whose = count(gpu.slow_users, "user") if gpu.slow_users else "hidden users"
    slow = f"It was the slow one in {count(gpu.card_jobs + gpu.unexplained_jobs, 'job')} of {whose}"
    match gpu.ground:
        case "own_readings":
            return f"{slow}, and in {gpu.card_jobs} its own clock or link was down."
        case "beyond_chance":
            return f"{slow}, and neither their hosts nor their code explain it."
        case "late_hosts":
            causes = ", ".join(gpu.host_causes)
            return f"In {count(gpu.host_jobs, 'job')} its rank was late on the host: {causes}."
        case "same_index":
            index = gpu.place.gpu
            return f"Such jobs wait for GPU {index} on other nodes too, so it follows the code."
        case "few_jobs":
            return f"{slow}, which may be chance."
    why = "Their code may be the cause" if gpu.slow_users else "They may all be one user's"
    return f"{slow}. {why}; try another job on it."


def notes(fleet: Fleet) -> list[str]:
    found, steps = [], fleet.coverage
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
        found.append(
            f"The data covers only about {span(sum(steps[n].seconds for n in seen))} of the "
            f"{span(fleet.end - fleet.start)} asked for. There is none for {' or '.join(missing)}."
        )
    if short := [step for step in steps if 0 < step.nodes < len(fleet.nodes)]:
        found.append(
            f"For about {span(sum(step.seconds for step in short))} some nodes gave no data: at "
            f"worst only {min(step.nodes for step in short)} of {len(fleet.nodes)} did."
        )
    if fleet.unaccounted:
        found.append(
            f"Jobs held GPUs on {count(fleet.unaccounted, 'node')} with no accounts, so their time "
            "is left out. Is `accounting` in metrics.drop there?"
        )
    if nameless := sum(not job.user for job in fleet.jobs):
        found.append(
            f"Prometheus has no user's name for {count(nameless, 'job')}. {NOT_IN_PROMETHEUS}"
        )
    if fleet.incomplete:
        found.append(
            f"Some of the jobs' counters are missing for {count(fleet.incomplete, 'node')}. Time "
            "that the others do not explain is unknown. Does a relabeling rule drop them?"
        )
    if fleet.impossible:
        found.append(IMPOSSIBLE_VALUES)
    if fleet.doubled:
        found.append(f"{count(fleet.doubled, 'node')} had more than one target; each counts once.")
    return found + [f"The answers may be partial: {warning}" for warning in fleet.warnings]
