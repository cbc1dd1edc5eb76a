import argparse
import os
import textwrap
import time

from gpumond.host.procfs import Procfs
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card
from gpumond.model.rank import Refusal
from gpumond.why import saved, unattended

# The job is over when these are read, so they advise nothing to do to it.
_REASONS: dict[Refusal | None, str] = {
    "yama": "the kernel forbids reading any process's memory (kernel.yama.ptrace_scope)",
    "permission": "the job's owner was not allowed to read its processes or their interpreter",
    "not_python": "its ranks are not Python programs that py-spy can read",
    "no_py_spy": "py-spy is not installed beside gpumond",
    "failed": "py-spy could not read its ranks in time",
    None: "its ranks had exited",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "To see the stacks of a job of yours, use `gpumond why`."
    # The unit runs itself again with these, as the job's owner.
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--read", action="append", type=_pid_and_gpu, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.read:
        return _read(args.job, dict(args.read))
    if os.environ.get("RUNTIME_DIRECTORY") != str(saved.FOLDER):
        raise UserError(f"only {saved.UNIT}.service runs this; you may want `gpumond why`")
    unattended.save_hung_jobs(args.state_dir)
    return 0


def _pid_and_gpu(text: str) -> tuple[int, Card]:
    pid, index = map(int, text.split(":"))
    return pid, Card(index)


def _read(job_id: str, cards: dict[int, Card]) -> int:
    from gpumond.why.answer import answer
    from gpumond.why.look import look_at
    from gpumond.why.text import screen
    from gpumond.wording.ranks import remedy

    look = look_at(Procfs("/proc"), list(cards))._replace(cards=cards)
    mains = [sample.main for one in look.rounds for sample in one.samples]
    if not any(main.stack for main in mains):
        refusal = next((main.refusal for main in mains if main.refusal), None)
        print(saved.no_stacks(_REASONS[refusal]))
        return unattended.NO_STACKS
    found = answer(f"job {job_id}", [look])
    causes = (one.diagnosis for group in found.groups for one in group.members)
    advice = next((remedy(one, is_over=True) for one in causes if one.cause), "")
    print(f"Stacks at {time.strftime('%Y-%m-%d %H:%M:%S %Z')}, when the hang was found:")
    print(textwrap.indent(screen(found._replace(advice=advice)), "  "))
    return 0
