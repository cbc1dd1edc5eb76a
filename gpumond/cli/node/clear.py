import argparse
import sys

from gpumond.daemon.clearing import clear_in_file
from gpumond.daemon.client import ask_daemon
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Json
from gpumond.model.text import printable

LONGEST_NAME = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "by index, PCI bus id or UUID, as in 0,3; or a network port, as in mlx5_3"
    parser.add_argument("-i", "--id", required=True, metavar="GPUS", help=help)


def run(args: argparse.Namespace) -> int:
    words = [word.strip() for word in args.id.split(",")]
    for word in words:
        if len(word.split()) != 1 or len(word) > LONGEST_NAME or not word.isprintable():
            raise UserError(f"-i: {word!r} is not an index, a PCI bus id or a UUID")
    saved = True
    for word in dict.fromkeys(words):
        answer = ask_daemon(args.state_dir, f"clear {word}", timeout=10)
        answer = answer or clear_in_file(args.state_dir, word, _lost_gpus(args))
        if "port" in answer:
            print(f"Port {word}: its past is forgotten, and it is judged again once it is active.")
        else:
            gpu = f"GPU {answer['index']} ({answer['uuid'] or 'no UUID'})"
            print(printable(f"{gpu}: {_done(answer)}."))
        saved = answer["saved"]
    if not saved:
        print("gpumond: the state file cannot be written, so a restart undoes it", file=sys.stderr)
    return 0 if saved else 1


def _lost_gpus(args: argparse.Namespace) -> set[str]:
    """As the driver says now, or if it cannot be asked, as the last daemon saw."""
    from gpumond.daemon import layers
    from gpumond.daemon.config import Config
    from gpumond.health.check import READ_SECONDS
    from gpumond.health.node_status import read_status

    status = read_status(layers.load(Config, args), READ_SECONDS).status
    findings = status["findings"] + status["faults_before_pause"] if status else []
    lost = (one for one in findings if one["cause"] == "lost")
    return {uuid for one in lost for uuid in one["gpu_uuids"] if uuid}


def _done(answer: Json) -> str:
    parts = [f"cleared XID {', '.join(map(str, answer['xids']))}"] if answer["xids"] else []
    if answer["gone"]:
        parts.append("it is gone, and now forgotten")
    elif answer.get("fault"):
        parts.append(f"the driver lists it and cannot read it ({answer['fault']}), which stands")
    if answer.get("state_lost"):
        parts.append("the node's warning of a lost state file is over")
    return "; ".join(parts) or "there was nothing to clear"
