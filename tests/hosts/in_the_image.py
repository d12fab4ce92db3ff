"""Jobs in the image that .ci/image has built: as its user, with a read-only root and no network."""

import json
import os
import shlex
import subprocess

import numpy as np
import pandas as pd
import pytest
from xgboost import XGBClassifier

from optworkers.anomaly.demo import write_demo
from optworkers.jobs.kinds import kind_names
from tests.hosts.network import Machine

TABLE_JOB = """
kind = "counterfactual"
model = "{model}"
input = "rows.parquet"
target.at_least = 0.6
features.ranges_from = "rows.parquet"
"""
SCORING = """
import pandas
def model(rows):
    return pandas.concat([rows.a, rows.b], axis=1).sum(axis=1) / 4
"""
ON_A_HEAD = """
export RAY_AUTH_TOKEN=only-on-loopback RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 HOME=/tmp
export RAY_USAGE_STATS_REPORT_URL=disabled RAY_raylet_start_wait_time_s=120
echo '{}' > ray_bootstrap_config.yaml
ray start --head --disable-usage-stats --num-cpus 1 --object-store-memory 100000000 > ray.log 2>&1
optworkers submit job.toml --address http://127.0.0.1:8265 --out /tmp/run
"""


def buildah(*words):
    return subprocess.check_output(["buildah", *words], text=True).strip()


@pytest.fixture(scope="module")
def image():
    """Its files and its settings."""
    name = os.environ["OPTWORKERS_IMAGE"]
    container = buildah("from", "--pull-never", name)
    settings = json.loads(buildah("inspect", "--type=image", name))["OCIv1"]["config"]
    yield buildah("mount", container), settings
    buildah("rm", container)


@pytest.fixture
def run(image, tmp_path):
    """Runs a script in a new container whose /tmp is `tmp_path`, and checks that all was ready."""
    root, settings = image
    tmp_path.chmod(0o1777)
    mounts = (
        f"mount --bind -o ro {root} {root}; mount --bind {tmp_path} {root}/tmp; cd {root};"
        "mount -t proc proc proc; mount --rbind /dev dev; mount -t tmpfs shm dev/shm;"
        "hostname localhost; echo 127.0.0.1 localhost > tmp/hosts; mount --bind tmp/hosts etc/hosts"
    )
    user = ["chroot", f"--userspec={settings['User']}", root, "env", "-i", "HOME=/home/ray"]

    def run(script):
        script = f"test $(id -u) = 1000; ! touch ~/file 2>&-|| exit 9; cd /tmp; exec 2>&1; {script}"
        try:
            output = container.shell(shlex.join([*user, *settings["Env"], "sh", "-ec", script]))
        except subprocess.CalledProcessError as error:
            pytest.fail(error.output)
        print(output)
        assert not any(word in output.lower() for word in ("compiling", "matplotlib", "warning"))
        kernels = "find {} -name '*.nbc' -printf '%P\\n'".format  # a worker compiles silently
        built = container.shell(kernels(f"{root}/home/ray/kernels")).split()
        used = container.shell(kernels(f"{root}/tmp/optworkers-kernels-1000") + " || true").split()
        assert set(used) <= set(built)
        return output

    with Machine(tmp_path / "boot.log", mounts) as container:
        yield run


def write_table_job(folder, model):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(200, 4)), columns=list("abcd"))
    rows["total"], rows["visits"] = rows.a + rows.c, random.integers(0, 9, len(rows))
    rows.to_parquet(folder / "rows.parquet")
    trees = XGBClassifier(n_estimators=20, max_depth=3, n_jobs=1)
    trees.fit(rows, rows.a * rows.b + rows.c > 0).save_model(folder / "model.json")
    (folder / "scoring.py").write_text(SCORING)
    (folder / "job.toml").write_text(TABLE_JOB.format(model=model))


@pytest.mark.parametrize("kind", kind_names())
def test_each_kind_runs_on_ray_and_reports(run, kind):
    output = run(f"optworkers demo {kind} --out run --workers 1; optworkers report run")
    assert "Finished" in output and "goes on in this process" not in output


@pytest.mark.parametrize("model", ["model.json", "scoring.py:model"])
def test_a_job_with_observed_ranges_runs_and_reports(run, tmp_path, model):
    write_table_job(tmp_path, model)
    assert "Finished 200 rows" in run("optworkers run job.toml --out run; optworkers report run")


def test_readings_in_time_are_checked_and_run(run, tmp_path):
    job = write_demo(tmp_path)
    job.write_text(job.read_text() + 'time = "time"\nseries = "model"\n')
    assert "Finished" in run("optworkers check job.toml; optworkers run job.toml --out run")


def test_a_head_takes_a_submitted_job(run, tmp_path):
    write_table_job(tmp_path, "scoring.py:model")
    assert "Finished 200 rows" in run(ON_A_HEAD)


def test_onnxruntime_reports_to_nobody_even_without_optworkers(run):
    assert run("python -c 'import onnxruntime'; printenv ORT_DISABLE_TELEMETRY") == "1\n"
