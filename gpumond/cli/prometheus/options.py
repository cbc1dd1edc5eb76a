"""The flags of the commands that read Prometheus."""

import argparse
import os

from gpumond.daemon import layers
from gpumond.daemon.config import Config, PrometheusSettings
from gpumond.history.prometheus.client import Client
from gpumond.history.prometheus.transport import Transport
from gpumond.model.errors import UserError
from gpumond.model.settings import duration, parsed

SITE_CONFIG = "/etc/gpumond/config.toml"


def add_prometheus_arguments(parser: argparse.ArgumentParser, since: str) -> None:
    help = f"how far back to look, such as 12h or 7d (default: {since})"
    parser.add_argument("--since", metavar="DURATION", default=since, help=help)
    add_server_arguments(parser)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cluster", metavar="NAME", help="only targets with this `cluster` label")
    layers.add_flags(parser, PrometheusSettings, "prometheus.")


def since_seconds(args: argparse.Namespace) -> float:
    return parsed(duration("1s", "3650d"), args.since, "--since")


def site_config(args: argparse.Namespace) -> Config:
    """The site's file is read unasked, so that users need to know nothing of the server."""
    named = args.config or os.environ.get(layers.variable("config"))
    path = named or (SITE_CONFIG if os.access(SITE_CONFIG, os.R_OK) else None)
    return layers.load(Config, argparse.Namespace(**vars(args) | {"config": path}))


def connect(args: argparse.Namespace) -> Client:
    settings = site_config(args).prometheus
    if not settings.url:
        raise UserError(
            "no Prometheus is set: give --prometheus.url, or set url under [prometheus] in "
            f"{SITE_CONFIG}, readable by all"
        )
    return Client(Transport(**vars(settings)))
