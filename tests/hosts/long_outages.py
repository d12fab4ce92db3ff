"""Faults that take minutes to show, with the timeouts that users get. Run by `make test-hosts`."""

import time

import pytest

from optworkers.engine.worker import LATE_SECONDS
from tests.engine.harness import assert_all_solved, snapshot
from tests.hosts.cluster import ROWS, assert_finished, assert_incomes_raised, ending
from tests.services import wait_until

on_both_pools = pytest.mark.parametrize("actors", [True, False], ids=["actors", "tasks"])


def assert_whole(cluster):
    out = cluster.download()
    assert_finished(out)
    assert_all_solved(out, ROWS)


@pytest.mark.parametrize("fault", ["vanish", "freeze"])
def test_a_driver_gives_up_on_its_head(cluster, fault):
    driver = cluster.run(on=cluster.workers[0], actors=fault == "vanish")
    cluster.await_work(driver)
    getattr(cluster.head, fault)()

    output = ending(driver, 1, seconds=120)

    assert "The head of the Ray cluster has not answered" in output
    assert output.endswith("Run the same command to continue.\n")
    out = cluster.out
    cluster.mend()
    cluster.out = out
    cluster.release()
    ending(cluster.run(actors=fault == "vanish"), 0)
    assert_whole(cluster)


@pytest.mark.parametrize("fault", ["vanish", "freeze"])
def test_submit_gives_up_on_its_head(cluster, fault):
    client = cluster.submit()
    cluster.await_work(client, hosts=1)
    getattr(cluster.head, fault)()
    output = ending(client, 1, seconds=120)
    assert "Lost contact with http://head:8265" in output and "Run the same command" in output


def test_submit_waits_for_a_quiet_job_and_through_a_short_cut(cluster):
    client = cluster.submit()
    cluster.await_work(client, hosts=1)
    drivers = "$(grep -la 'optworkers.run.job[.]toml' /proc/[0-9]*/cmdline | cut -d/ -f3)"
    cluster.head.shell(f"kill -STOP {drivers}")
    cluster.laptop.cut_off_from(cluster.head)
    time.sleep(15)
    cluster.laptop.reconnect()
    cluster.head.reconnect()
    time.sleep(115)
    cluster.head.thaw()
    cluster.release()
    ending(client, 0)
    assert_incomes_raised(cluster)


@on_both_pools
def test_the_rows_of_a_worker_that_loses_the_store_go_to_the_other(cluster, actors):
    driver = cluster.run(actors=actors)
    cluster.await_work(driver)
    cluster.workers[1].cut_off_from(cluster.store)
    cluster.release()
    assert "The host worker-2 cannot use the storage" in ending(driver, 0)
    assert_whole(cluster)


def test_a_run_stops_when_no_worker_has_the_store(cluster):
    driver = cluster.run()
    cluster.await_work(driver)
    cluster.store.cut_off_from(*cluster.workers)
    cluster.release()
    output = ending(driver, 1)
    assert "Storage failed" in output and all(host.name in output for host in cluster.workers)


@on_both_pools
def test_a_run_goes_on_without_a_worker_behind_a_partition(cluster, actors):
    driver = cluster.run(actors=actors)
    cluster.await_work(driver)
    near, far = cluster.workers
    far.cut_off_from(cluster.head, cluster.store, near)
    cluster.release(near)
    assert "A worker was lost" in ending(driver, 0)
    assert_whole(cluster)
    far.close()


def test_a_worker_that_wakes_after_the_end_changes_nothing(cluster):
    driver = cluster.run()
    cluster.await_work(driver)
    prompt, late = cluster.workers
    late.freeze()
    late.cut_off_from(cluster.head, prompt)  # so that it does not learn that it is dead
    cluster.release()
    time.sleep(LATE_SECONDS)
    ending(driver, 0)

    def contents():
        out = cluster.download()
        return {path.relative_to(out): content for path, (_, content) in snapshot(out).items()}

    before = contents()
    late.shell(
        f"nft 'table ip seen {{ chain output {{ type filter hook output priority 0; "
        f"ip daddr {cluster.store.address} tcp flags psh counter; }}; }}'"
    )
    late.thaw()
    wait_until(lambda: "packets 0" not in late.shell("nft list table ip seen"), "its request")
    time.sleep(10)
    assert contents() == before
    assert_whole(cluster)


def test_of_four_drivers_on_three_hosts_one_holds_the_folder(cluster):
    for host in (cluster.head, *cluster.workers):
        cluster.write_job(host)
    drivers = [cluster.drive(host) for host in (cluster.head, cluster.head, *cluster.workers)]
    wait_until(lambda: sum(each.popen.poll() is not None for each in drivers) >= 3, "refusals")
    cluster.release()
    *refused, holder = sorted(drivers, key=lambda each: -each.popen.wait(300))
    assert all("is in use by process" in ending(each, 2) for each in refused)
    ending(holder, 0)
    assert_whole(cluster)
