"""Faults on a cluster of several hosts that show within seconds. See also long_outages.py."""

import re
import shutil

import pytest

from optworkers import __version__
from tests.engine.harness import ROOT, records
from tests.hosts.cluster import METRICS_PORT, ROWS, assert_incomes_raised, ending

SCRAPE = f"""
import os, urllib.request as web
token = {{"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}}
print(web.urlopen(web.Request("http://head:{METRICS_PORT}/metrics", headers=token)).read().decode())
"""


def test_a_machine_that_is_no_node_is_told_to_submit(cluster):
    output = ending(cluster.run(on=cluster.laptop), 2)
    assert "no node of the Ray cluster" in output
    assert "optworkers submit JOB --address http://head:8265" in output
    assert not cluster.download().exists()


@pytest.mark.parametrize("is_alike", [True, False], ids=["alike", "of-other-modules"])
def test_a_worker_of_another_release_answers_no_row(cluster, is_alike):
    package = cluster.workers[1].disk / "packages/optworkers"
    shutil.copytree(ROOT / "optworkers", package) if is_alike else package.mkdir()
    source = (ROOT / "optworkers/__init__.py").read_text() if is_alike else ""
    (package / "__init__.py").write_text(source + "__version__ = '9.1.0'\n")
    cluster.release(cluster.workers[1])  # the other hangs, so any row would be from this one

    output = ending(cluster.run(actors=is_alike), 1)

    assert f"worker-2 has optworkers 9.1.0, but the driver has {__version__}" in output
    assert {file.name for file in cluster.download().rglob("*")} == {"run.json"}


def test_a_submitted_python_model_outlives_a_killed_worker(cluster):
    client = cluster.submit()
    cluster.await_work(client, hosts=1)[0].crash()
    cluster.release()
    assert "A worker was lost" in ending(client, 0)
    assert_incomes_raised(cluster)


def test_without_workers_a_run_shows_its_stall_and_stops(cluster):
    driver = cluster.run("--wait-for-workers=3")
    cluster.await_work(driver)
    cluster.release(cluster.workers[0])

    def gauge(text, name, label=""):
        line = rf'(?m)^ray_optworkers_{name}{{.*run="{cluster.out}".*{label}.*}} (\S+)'
        return max(map(float, re.findall(line, text)), default=0)

    def shows_a_stall():
        text = cluster.laptop.python(SCRAPE)
        return (
            gauge(text, "rows", 'status="solved"') == ROWS - 16
            and gauge(text, "seconds_since_progress") > 1
            and "ray_optworkers_rows_per_second" in text
        )

    driver.wait_until(shows_a_stall, "the metrics")
    for worker in cluster.workers:
        worker.crash()

    output = ending(driver, 1)

    assert "The cluster has no worker node. Waiting up to 3.0 s" in output
    assert "no worker node for 3 s" in output and "Run the same command" in output
    out = cluster.download()
    assert records(out).num_rows == ROWS - 16 and not (out / "_SUCCESS").exists()
