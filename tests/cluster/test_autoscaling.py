"""Ray's real autoscaler, with a provider that starts real nodes on this machine."""

import json
import sys

import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)

import optworkers
from tests.engine import toy
from tests.services import LOOPBACK, Process, RayCluster, free_ports, wait_until

ROWS = 2000
SET_UP_STAGES = ("setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A head that solves nothing, under the autoscaler version that the manifests ask for."""
    (port,) = free_ports(1)
    worker = {"CPU": 1, "object_store_memory": 100 * 2**20}
    config = {
        "cluster_name": "tests",
        "max_workers": 2,
        "idle_timeout_minutes": 0.03,
        "provider": {
            "type": "external",
            "module": f"{FakeMultiNodeProvider.__module__}.{FakeMultiNodeProvider.__name__}",
            "gcs_address": f"{LOOPBACK}:{port}",
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{stage}_commands": [] for stage in SET_UP_STAGES},
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "solver": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 2},
        },
    }
    file = tmp_path_factory.mktemp("autoscaler") / "config.yaml"
    file.write_text(json.dumps(config))
    environment = {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
    }
    with RayCluster(0, f"--autoscaling-config={file}", environment=environment, port=port) as ray:
        yield ray


def worker_nodes(cluster):
    nodes = cluster.get("/api/v0/nodes").json()["data"]["result"]["result"]
    return sum(node["state"] == "ALIVE" and not node["is_head_node"] for node in nodes)


@pytest.mark.parametrize("actors", [True, False], ids=["actors", "tasks"])
def test_a_run_grows_the_cluster_from_zero_and_lets_it_go(cluster, actors, tmp_path, monkeypatch):
    for name, value in cluster.client_environment.items():
        monkeypatch.setenv(name, value)
    # The work waits for a second worker, and the last two parts keep both until they are counted.
    acts = dict.fromkeys(range(0, ROWS, 50), "meet") | {ROWS - 51: "hang", ROWS - 1: "hang"}
    job = toy.write_job(tmp_path, ROWS, acts=acts, actors=actors, part_rows=50)
    command = [sys.executable, "-m", toy.__name__, "run", job, "--out", tmp_path / "run"]
    assert worker_nodes(cluster) == 0

    with Process([*command, "--address", cluster.address], tmp_path / "log") as driver:
        driver.wait_until(lambda: worker_nodes(cluster) == 2, "two nodes")
        (tmp_path / "mended").touch()
        assert driver.popen.wait(180) == 0, driver.output()

    wait_until(lambda: worker_nodes(cluster) == 0, "the nodes to be removed")
    with toy.installed():
        records = optworkers.open_results(tmp_path / "run").table()
    assert records["value"].to_pylist() == [2.0 * row for row in range(ROWS)]
    assert len(records["pid"].unique()) >= 2
