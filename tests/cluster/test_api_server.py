"""A real kube-apiserver judges the manifests. Nothing is scheduled: there are no nodes."""

import json

import pytest

from tests.cluster.kubernetes import FOLDERS, K8S, api_server, groups, render
from tests.services import wait_until

APPLY = ("apply", "--server-side", "--dry-run=server", "--validate=strict")
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as kubectl:
        yield kubectl


@pytest.fixture(scope="module")
def kuberay(kubectl, shared_data):
    assert_accepted(kubectl("apply", "--server-side", "--filename", shared_data / "kuberay"))
    established = ("wait", "--for=condition=Established", "crd", "--all")
    wait_until(lambda: kubectl(*established).returncode == 0, "the KubeRay definitions")


def assert_accepted(answer):
    assert (answer.returncode, answer.stderr) == (0, "")


@each_folder
@pytest.mark.usefixtures("kuberay")
def test_strict_validation_accepts(kubectl, folder):
    assert_accepted(kubectl(*APPLY, "--kustomize", folder))


@pytest.mark.usefixtures("kuberay")
def test_strict_validation_catches_a_misspelt_field(kubectl):
    job = render(K8S / "base")["RayJob"]
    job["spec"]["backofLimit"] = job["spec"].pop("backoffLimit")
    answer = kubectl(*APPLY, "--filename=-", stdin=json.dumps(job))
    assert answer.returncode != 0
    assert "backofLimit" in answer.stderr


@each_folder
def test_the_templates_make_valid_pods(kubectl, folder):
    """A custom resource's templates are not checked until the operator makes pods of them."""
    for group in groups(render(folder)):
        pod = group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}}
        assert_accepted(kubectl(*APPLY, "--filename=-", stdin=json.dumps(pod)))


def test_the_claim_is_valid(kubectl):
    assert_accepted(kubectl(*APPLY, "--filename", K8S / "overlays/shared-volume/claim.yaml"))
