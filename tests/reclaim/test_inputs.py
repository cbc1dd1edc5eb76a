"""The policy's file, and Prometheus's answers."""

import re
from types import SimpleNamespace

import pytest

from gpumond.history.prometheus.client import Sample
from gpumond.history.prometheus.promql import Labels
from gpumond.history.prometheus.stops import read_views
from gpumond.model.errors import UserError
from gpumond.reclaim import policy
from tests.support.prometheus import ROOT

SHIPPED = ROOT / "systemd/reclaim.toml"
RULE = '[[rule]]\nhang = {{ warn-after = "10m", {} }}'


def test_the_shipped_file_is_the_default_and_holds_with_every_line_switched_on(tmp_path):
    assert policy.load(SHIPPED) == policy.SHIPPED
    (opened := tmp_path / "p").write_text(re.sub(r"(?m)^#(?=\S)", "", SHIPPED.read_text()))
    assert policy.load(opened).rule[0].hang.notice == 1800


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("version = 2", "reads version 1, not 2"),
        ("most_ended = 1\nmost-ended = 9", "given twice"),
        ("[exmept]", "unknown field `exmept`"),
        ('[exempt]\nusers = "ada"', "Expected `array`"),
        ('[exempt]\nusers = ["ada, bob"]', "one name"),
        ('[exempt]\naccounts = ["phys*"]', "one name"),
        ('[[rule]]\npartition = ["a"]', "unknown field `partition`"),
        ("[[rule]]\npartitions = []", "length >= 1"),
        ('[mail]\nsender = "gpumond"\ndomain = "example.org"', "mail address"),
        (RULE.format('end_after = "1h"'), "both end_after and action"),
        (RULE.format('end_after = "10m", action = "cancel"'), "more than warn_after"),
        (RULE.format('end_after = "900", action = "cancel"'), "with its unit"),
        (RULE.format('end_after = 900, action = "cancel"'), "with its unit"),
        (RULE.format('end_after = "1h", action = "kill"'), "cancel, requeue or"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, said):
    (path := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(UserError, match=re.escape(said)):
        policy.load(path)


def nodes_seen(clusters, chosen=None, warnings=()):
    """Each cluster has a job 7, on a node that is named after the cluster."""
    own = [Labels(cluster=c, instance="n1:9466", node=f"of {c}", job_id="7") for c in clusters]
    return nodes_among(own, chosen, warnings)


def nodes_among(own, chosen=None, warnings=()):
    samples = [Sample(labels, 1) for labels in own]
    answers = {"nodes": samples, "findings": samples, "owners": [], "stops": []}
    client = SimpleNamespace(instants=lambda *_: answers, warnings=warnings)
    return [view.node for view in read_views(client, chosen, "east", 0)["7"]]


def test_only_the_schedulers_own_cluster_is_read():
    assert nodes_seen(["west", "East", ""]) == ["of East"]
    assert nodes_seen([""]) == ["of "]
    assert nodes_seen(["a", "b"], chosen="b") == ["of b"]
    for clusters in ["west"], ["west", ""]:
        with pytest.raises(UserError, match="--cluster"):
            nodes_seen(clusters)


def test_nodes_are_listed_by_name_whatever_their_addresses():
    addresses = {"n2": "10.0.0.1:9466", "n1": "10.0.0.2:9466"}
    own = [Labels(instance=at, node=node, job_id="7") for node, at in addresses.items()]
    assert nodes_among(own) == ["n1", "n2"]


def test_no_answer_and_a_partial_one_are_errors():
    with pytest.raises(UserError, match="no fresh series"):
        nodes_seen([])
    with pytest.raises(UserError, match="partial answer"):
        nodes_seen(["east"], warnings=["a store is down"])
