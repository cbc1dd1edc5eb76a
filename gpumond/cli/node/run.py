import argparse
import gc
import sys
import threading
from contextlib import closing

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.model.errors import UserError


class _SkipStructlogExtras:
    """An import hook. structlog loads these wherever they are installed, as they are beside most
    training code, and has no setting against it. They take 4 MiB, and we use neither."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("rich", "greenlet"):
            raise ModuleNotFoundError(name=name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layers.add_flags(parser, Config, demo={"nargs": "?", "const": "mixed", "metavar": "SCENARIO"})


def run(args: argparse.Namespace) -> int:
    sys.meta_path.insert(0, hook := _SkipStructlogExtras())
    from gpumond.daemon import log
    from gpumond.daemon.service import Service

    sys.meta_path.remove(hook)
    sys.path_importer_cache.clear()  # directory listings and garbage from the imports: 0.2 MiB
    gc.collect()
    with closing(log.Writer()) as writer:
        logger = log.logger(writer)
        # Python's own tracebacks would reach the journal as many lines of mere information.
        threading.excepthook = lambda hook: logger.error("a thread failed", exc_info=hook.exc_value)
        try:
            service = Service(lambda: layers.load(Config, args), logger)
            if service.store.config.kubernetes.on_fault:
                from gpumond.health.marking import Marker

                threading.Thread(target=Marker(service.store, logger).run, daemon=True).start()
            service.run()
        except UserError:
            raise
        except Exception:
            logger.exception("the daemon failed")
            return 1
    return 0
