"""Which nodes get work, on a cluster and a clock that the test controls."""

from types import SimpleNamespace

import pytest
import ray

from optworkers import RunStoppedError
from optworkers.engine.ray import nodes


@pytest.fixture
def cluster(monkeypatch):
    def listed():
        alike = {"Alive": True, "Resources": {"CPU": 1}}
        return [{"NodeID": name, "NodeManagerHostname": name, **alike} for name in state.names]

    state = SimpleNamespace(names=list("abcd"), now=1.0)
    monkeypatch.setattr(ray, "nodes", listed)
    monkeypatch.setattr(nodes, "time", SimpleNamespace(monotonic=lambda: state.now))
    return state


def test_storage_that_fails_on_host_after_host_stops_the_run(cluster):
    usable = nodes.Nodes(900)
    usable.avoid("a", OSError("down"))
    usable.note_answer()
    cluster.now += 180
    usable.avoid("b", OSError("down"))
    cluster.now += 180
    with pytest.raises(OSError, match="down"):
        usable.avoid("c", OSError("down"))


def test_an_avoided_host_gets_another_chance(cluster):
    usable = nodes.Nodes(900)
    usable.avoid("a", OSError("down"))
    assert usable.cpus == 3
    cluster.now += 601
    assert usable.cpus == 4 and usable.selector() is None
    usable.avoid("a", OSError("down"))


def test_a_run_with_only_an_avoided_host_left_does_not_wait_for_ever(cluster):
    usable = nodes.Nodes(900)
    usable.avoid("a", OSError("down"))
    cluster.names = ["a"]
    with pytest.raises(RunStoppedError, match="no worker node"):
        for _ in range(20):
            cluster.now += 60
            assert usable.cpus == 0
