import argparse
import sys

from gpumond.daemon.clearing import clear_in_file
from gpumond.daemon.client import ask_daemon
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Json
from gpumond.wording.text import printable

LONGEST_NAME = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--id", required=True, metavar="GPUS", help="by index, PCI bus id or UUID, as in 0,3"
    )


def run(args: argparse.Namespace) -> int:
    words = [word.strip() for word in args.id.split(",")]
    for word in words:
        if len(word.split()) != 1 or len(word) > LONGEST_NAME or not word.isprintable():
            raise UserError(f"-i: {word!r} is not an index, a PCI bus id or a UUID")
    saved = True
    for word in dict.fromkeys(words):
        answer = ask_daemon(args.state_dir, f"clear {word}", timeout=10)
        answer = answer or clear_in_file(args.state_dir, word)
        print(printable(f"GPU {answer['index']} ({answer['uuid'] or 'no UUID'}): {_done(answer)}."))
        saved = answer["saved"]
    if not saved:
        print("gpumond: the state file cannot be written, so a restart undoes it", file=sys.stderr)
    return 0 if saved else 1


def _done(answer: Json) -> str:
    parts = [f"cleared XID {', '.join(map(str, answer['xids']))}"] if answer["xids"] else []
    if "gone" not in answer:
        parts.append("if it was removed, it is forgotten")
    elif answer["gone"]:
        parts.append("it is gone, and now forgotten")
    elif answer["fault"]:
        parts.append(f"the driver lists it and cannot read it ({answer['fault']}), which stands")
    return "; ".join(parts) or "there was nothing to clear"
