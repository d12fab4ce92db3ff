"""The package as a newcomer gets it: from a wheel, or in the image. Neither needs the network."""

import json
import os
import re
import shlex
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest

from optworkers._jit.cache import cache_folder
from optworkers.counterfactual.demo import variations
from optworkers.counterfactual.solvers.portfolio import BACKENDS
from optworkers.engine.plan import plan_run
from optworkers.jobs.kinds import kind_names
from optworkers.jobs.schema import load_job
from tests.services import program

ROOT = Path(__file__).parents[1]


class Machine:
    """An environment outside the checkout, which borrows only the dependencies from this one."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        (self.packages,) = folder.glob("venv/lib/*/site-packages")
        (self.packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
        self.environment = os.environ | {
            "PATH": f"{folder / 'venv/bin'}{os.pathsep}{os.defpath}",
            "PYTHONPATH": "",
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this backwards: 0 turns isolation off
        }
        self._as_user = []

    def give_up_writing_to_the_installation(self):
        self.run("chmod -R a-w venv/lib")
        if os.geteuid() == 0:  # root ignores permissions until it loses its capabilities
            self._as_user = [program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
        self.run("! touch venv/lib/*/site-packages/optworkers/py.typed.new")

    def run(self, script, folder=None):
        ended = subprocess.run(
            [*self._as_user, "sh", "-c", f'pip() {{ python -m pip "$@"; }}; {script}'],
            cwd=folder or self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout


@pytest.fixture(scope="module")
def newcomer(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("install") / "Données de l'été")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", machine.folder]
    subprocess.run(build, cwd=ROOT, check=True)
    machine.run("pip install --no-deps --ignore-installed ./optworkers-*.whl")
    machine.give_up_writing_to_the_installation()
    yield machine
    machine.run("chmod -R u+w venv/lib")


def test_the_wheel_is_what_runs_and_it_is_typed(newcomer):
    found = newcomer.run("python -c 'import optworkers; print(*optworkers.__path__)'")
    assert Path(found.strip()) == newcomer.packages / "optworkers"
    assert (newcomer.packages / "optworkers/py.typed").is_file()


@pytest.mark.parametrize("kind", kind_names())
def test_a_demo_runs_from_a_read_only_wheel(newcomer, kind):
    newcomer.run(
        f"optworkers demo {kind} --out {kind} && optworkers report {kind} --to {kind}.html"
    )
    status = json.loads(newcomer.run(f"optworkers status {kind} --json"))
    assert status["rows_done"] == status["rows"] > 0
    assert (newcomer.folder / f"{kind}.html").stat().st_size > 0


def test_compile_reaches_every_registered_backend(tmp_path):
    plans = [plan_run(load_job(job)) for job in variations(tmp_path)]
    solvers = [plan.workload.solver(plan.table, None) for plan in plans]
    reached = {type(each).__name__ for solver in solvers for each in solver.portfolio.backends}
    reached |= {"TabulatedSearch", "ScorecardSearch"}  # which only call other searches
    assert reached == {entry.partition(":")[2] for entry in BACKENDS}


def dockerfile_steps():
    text = (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", "")
    return re.findall(r"(?m)^([A-Z]+) (.*)", text)


def test_the_dockerfiles_steps_work(tmp_path):
    """With no container engine: the image's paths move into a folder, and USER drops privileges.

    To spare a second compilation, the steps share this machine's kernels and processor.
    """
    image = Machine(tmp_path)
    image.environment["RAY_VERSION"] = metadata.version("ray")
    home = tmp_path / "home/ray"
    home.mkdir(parents=True)
    (home / "kernels").symlink_to(cache_folder())
    preamble, steps = "", dockerfile_steps()
    for instruction, text in steps:
        text = re.sub(r"(?<![^ =])/(?=src|home)", f"{tmp_path}/", text)
        if instruction == "COPY":
            image.run(f"mkdir -p {tmp_path}/src && cp -r {text}", ROOT)
        elif instruction == "ENV":
            preamble += f"export {text}; unset NUMBA_CPU_NAME NUMBA_CPU_FEATURES; "
        elif instruction == "WORKDIR":
            preamble += f"cd {text}; "
        elif instruction == "USER":
            image.give_up_writing_to_the_installation()
        elif instruction == "RUN" and not text.startswith("useradd"):
            image.run(preamble + text)

    assert dict(steps)["USER"] == "1000"  # as the manifests' runAsUser
    assert "submit" in image.run(preamble + shlex.join(json.loads(dict(steps)["CMD"])))
    assert [path.name for path in home.iterdir()] == ["kernels"]
    image.run("chmod -R u+w venv/lib")
