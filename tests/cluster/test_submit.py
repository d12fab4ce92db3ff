"""`optworkers submit` against a real `ray start` head with token authentication."""

import json
import re
import shlex
import signal
import subprocess
import sys

import onnx
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import optworkers
from optworkers.jobs.kinds import kind_module, kind_names
from tests.cluster.answers import answers
from tests.cluster.kubernetes import K8S, render
from tests.services import LOOPBACK, Process, RayCluster, free_ports, wait_until

COMMAND = [sys.executable, "-m", "optworkers", "submit"]


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(cpus=1) as cluster:
        yield cluster


@pytest.fixture
def job(tmp_path):
    return write_demo("projection", tmp_path / "job")


@pytest.fixture
def command(cluster, job, tmp_path, monkeypatch):
    """A command that would succeed. A later option overrides an earlier one."""
    for name, value in cluster.client_environment.items():
        monkeypatch.setenv(name, value)
    return [*COMMAND, "--address", cluster.jobs_address, "--out", tmp_path / "run"]


def write_demo(kind, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return kind_module(kind, "demo").write_demo(folder)


def add_a_second_model(job):
    """Of the same name in another folder, with its weights in a side file."""
    (folder := job.parent.with_name("challenger")).mkdir()
    model = onnx.load(job.with_name("model.onnx"))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    models = '["model.onnx", "../challenger/model.onnx"]'
    job.write_text(job.read_text().replace('"model.onnx"', models))


def finish(*command):
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Traceback" not in ended.stderr
    return ended.returncode, ended.stdout + ended.stderr


def ray_job(cluster, output):
    return cluster.get(f"/api/jobs/{re.search(r'raysubmit_[0-9A-Za-z]+', output)[0]}").json()


def stand_in(folder, run, version=optworkers.__version__):
    """Options under which the cluster's optworkers has this version, and does `run` for a run."""
    (folder / "optworkers").mkdir()
    (folder / "optworkers/__init__.py").touch()
    (folder / "optworkers/__main__.py").write_text(
        f"import os, sys, time\nif '--version' in sys.argv: print('optworkers {version}')\n"
        f"else: {run}"
    )
    (folder / "env.yaml").write_text(json.dumps({"env_vars": {"PYTHONPATH": str(folder)}}))
    return "--runtime-env", folder / "env.yaml"


@pytest.mark.parametrize("kind", kind_names())
def test_a_submitted_job_gives_the_answers_of_a_local_run(command, kind, tmp_path, monkeypatch):
    job = write_demo(kind, tmp_path / "données d'été")
    if kind == "counterfactual":
        add_a_second_model(job)
    out = tmp_path / "it's $(one) run"
    local = optworkers.run(job, tmp_path / "local", workers=0)
    monkeypatch.setenv("RAY_ADDRESS", f"http://{LOOPBACK}:1")  # --address wins

    code, output = finish(*command, job, "--out", out)

    assert code == 0, output
    assert output.count("Finished") == 1
    submitted = optworkers.open_results(out)
    assert answers(submitted).equals(answers(local))
    assert submitted.record["fingerprints"] == local.record["fingerprints"]  # so either can resume


def test_a_python_file_travels_with_what_it_reads_and_runs_on_workers(command, tmp_path):
    files = {
        "rows.csv": "income,home\n10,rent\n20,own\n90,own\n",
        "bonus.csv": "home,bonus\nown,30\nrent,0\n",
        "curves.py": "def root(x): return x ** 0.5",
        "scoring.py": (
            "import threading, pandas, curves\nlock = threading.Lock()\n"
            "bonus = pandas.read_csv('bonus.csv', index_col='home').bonus\n"
            "def model(x):\n    with lock: return curves.root(x.income + x.home.map(bonus))"
        ),
        "job.toml": (
            'kind = "counterfactual"\nmodel = "scoring.py:model"\ninput = "rows.csv"\n'
            'target.at_least = 7.99\nfeatures.ranges_from = "rows.csv"'
        ),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    code, output = finish(*command, tmp_path / "job.toml", "--workers", "1")

    assert code == 0, output
    assert "bonus.csv" in output and "curves.py" in output
    found = optworkers.open_results(tmp_path / "run").counterfactuals().to_pydict()
    assert found["income"] == [64, 34, 90]


@pytest.mark.usefixtures("command")
@pytest.mark.parametrize("overlay", ["shared-volume", "s3"])
def test_the_manifests_entrypoint_runs_its_job_file(cluster, overlay, tmp_path, request):
    """Submitted as KubeRay does it, with the pods' mounts and bucket moved to the test's."""
    objects = render(K8S / "overlays" / overlay)
    storage, secret = str(tmp_path), {}
    if overlay == "s3":
        storage = request.getfixturevalue("s3")
        secret = request.getfixturevalue("object_store").client_environment
    moves = {"/job/": f"{tmp_path}/", "/data/": f"{storage}/", "s3://my-bucket/": f"{storage}/"}

    def moved(text):
        return re.sub("|".join(moves), lambda place: moves[place[0]], text)

    demo = write_demo("counterfactual", tmp_path / "inputs")
    if overlay == "s3":
        fs.copy_files(str(demo.parent), f"{storage}/inputs")
    (tmp_path / "job.toml").write_text(moved(objects["ConfigMap"]["data"]["job.toml"]))
    entrypoint = shlex.split(moved(objects["RayJob"]["spec"]["entrypoint"]))

    code, output = finish(
        *(sys.executable, "-m", "ray.scripts.scripts", "job", "submit"),
        *("--address", cluster.jobs_address),
        *("--runtime-env-json", json.dumps({"env_vars": secret})),
        *("--", *entrypoint),
    )

    assert code == 0, output
    statuses = optworkers.open_results(entrypoint[-1]).table()["status"].to_pylist()
    assert len(statuses) == pq.read_metadata(demo.parent / "rows.parquet").num_rows
    assert "optimal" in statuses


def test_no_wait_returns_while_the_job_goes_on(cluster, command, job, tmp_path):
    go_on = tmp_path / "go-on"
    waits = f"\n    while not os.path.exists({str(go_on)!r}): time.sleep(0.1)"
    code, output = finish(*command, job, "--no-wait", *stand_in(tmp_path, waits))
    assert code == 0
    assert f"optworkers status {tmp_path / 'run'}" in output
    go_on.touch()
    wait_until(lambda: ray_job(cluster, output)["status"] == "SUCCEEDED", "the job to end")


def test_options_reach_the_run_and_its_exit_code_comes_back(cluster, command, job, tmp_path):
    out = "s3://key:hunter2@bucket/run"
    echoes = stand_in(tmp_path, f"sys.exit(str(sys.argv[1:]).replace({out!r}, 'OUT'))")
    code, output = finish(*command, job, "--workers=3", "--retry=unknown", "--out", out, *echoes)
    assert code == 1
    assert str(["run", "job.toml", "--out", "OUT", "--retry=unknown", "--workers=3"]) in output
    assert "hunter2" not in output + str(ray_job(cluster, output))


def test_a_killed_driver_is_a_stopped_run(command, job, tmp_path):
    code, output = finish(*command, job, *stand_in(tmp_path, "os.kill(os.getpid(), 9)"))
    assert code == 1
    assert "as failed" in output


def test_ctrl_c_stops_the_job(cluster, command, job, tmp_path):
    sleeps = stand_in(tmp_path, "print('asleep'); time.sleep(600)")
    with Process([*command, job, *sleeps], tmp_path / "log") as client:
        client.wait_until(lambda: "asleep" in client.output(), "the job's log")
        client.popen.send_signal(signal.SIGINT)
        assert client.popen.wait(60) == 1
    wait_until(lambda: ray_job(cluster, client.output())["status"] == "STOPPED", "the job to stop")


@pytest.mark.parametrize("version", ["0.0.1", ""])
def test_another_version_on_the_cluster_is_explained(command, job, tmp_path, version):
    code, output = finish(*command, job, *stand_in(tmp_path, "print('solving')", version))
    assert code == 2
    assert f"{optworkers.__version__}, but the cluster has {version or 'no optworkers'}" in output
    assert "solving" not in output


@pytest.mark.parametrize(
    ("token", "message"), [("wrong", "rejected the token"), (None, "none is set")]
)
def test_a_wrong_or_missing_token_is_explained(command, job, tmp_path, monkeypatch, token, message):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", token) if token else monkeypatch.delenv("RAY_AUTH_TOKEN")
    code, output = finish(*command, job)
    assert code == 2
    assert message in output
    assert "RAY_AUTH_TOKEN" in output


def test_an_address_with_no_jobs_api_is_explained(cluster, command, job):
    for address in (f"{LOOPBACK}:{free_ports(1)[0]}", cluster.address):
        code, output = finish(*command, job, "--address", f"http://{address}")
        assert code == 2
        assert f"No Ray Jobs API answers at http://{address}" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "runs/a"], "--out runs/a is relative"),
        (["--address", f"{LOOPBACK}:6379"], "optworkers run --address"),
        (["--runtime-env", "absent.yaml"], "absent.yaml"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_sent(cluster, command, job, options, message):
    jobs_before = len(cluster.get("/api/jobs/").json())
    code, output = finish(*command, job, *options)
    assert code == 2
    assert message in output
    assert len(cluster.get("/api/jobs/").json()) == jobs_before


def test_a_faulty_job_is_refused_here_even_with_no_wait(command, job):
    job.write_text('keep = ["absent"]\n' + re.sub(r"(?m)^keep.*", "", job.read_text()))
    code, output = finish(*command, job, "--no-wait")
    assert code == 2
    assert "absent" in output
