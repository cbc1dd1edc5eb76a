import pytest

from tests.support.slurm_node import Node


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A node without Slurm."""
    node = Node(tmp_path, monkeypatch)
    yield node
    node.close()


@pytest.fixture
def node(bare):
    return bare.install_slurm()
