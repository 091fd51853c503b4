"""Each values file, on a real API server that enforces Pod Security "restricted"."""

import base64
import json
import os
import subprocess

import pytest

from tests.support.chart import EVERYTHING_ON, VALUES_FILES, helm, of_kind, pods, render
from tests.support.kubernetes import tool
from tests.support.processes import run_chiasm, users_environment, wait_until

pytestmark = pytest.mark.kubernetes

# Their controllers are not here. Unless `make test-crds` gives their schemas, they are only stored.
CRDS = os.environ.get("CHIASM_TEST_CRDS")
FOREIGN_KINDS = [
    ("cert-manager.io", "v1", "Certificate"),
    ("gateway.networking.k8s.io", "v1", "HTTPRoute"),
    ("gateway.networking.k8s.io", "v1", "BackendTLSPolicy"),
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("monitoring.coreos.com", "v1", "PodMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet"),
]


@pytest.fixture(scope="module")
def kubectl(kubernetes):
    def run(words, document=None, **options):
        return kubernetes.run("kubectl", *words.split(), input=json.dumps(document), **options)

    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    if CRDS:
        run(f"create -f {CRDS}")
    for group, version, kind in [] if CRDS else FOREIGN_KINDS:
        served = {"name": version, "served": True, "storage": True}
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        # Kubernetes' own groups need this.
        approval = {"api-approved.kubernetes.io": "unapproved, for a test"}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{names['plural']}.{group}", "annotations": approval},
            "spec": {"group": group, "scope": "Namespaced", "names": names},
        }
        definition["spec"]["versions"] = [served | {"schema": {"openAPIV3Schema": anything}}]
        run("create -f -", definition)
    run("wait --for condition=Established crd --all")
    return run


@pytest.mark.parametrize("file", VALUES_FILES)
def test_the_pods_are_admitted(kubernetes, kubectl, file):
    namespace = file.removesuffix(".yaml").replace(".", "-")
    kubectl(f"create namespace {namespace}")
    kubectl(f"label namespace {namespace} pod-security.kubernetes.io/enforce=restricted")
    where = ["--namespace", namespace, "--kubeconfig", kubernetes.kubeconfig]
    result = helm("install chiasm", file, EVERYTHING_ON, *where)
    assert result.returncode == 0, result.stderr
    assert "curl https://127.0.0.1:8000/v1/chat/completions" in result.stdout

    def created():
        items = json.loads(kubectl(f"-n {namespace} get pods -o json").stdout)["items"]
        return {item["metadata"]["labels"]["app.kubernetes.io/component"] for item in items}

    documents = render(file, EVERYTHING_ON)
    wait_until(lambda: created() == {*of_kind(documents, "Deployment"), "loadtest", "prepare"}, 60)

    # Unlike Helm, this refuses a field that a schema lacks.
    foreign = [d for d in documents if d["kind"] in {kind for *_, kind in FOREIGN_KINDS}]
    listing = {"apiVersion": "v1", "kind": "List", "items": foreign}
    strictly = "create --dry-run=server --validate=strict -f -"
    kubectl(strictly, listing)
    for document in foreign if CRDS else ():
        misspelt = document | {"spec": document["spec"] | {"replicaz": 1}}
        assert "unknown field" in kubectl(strictly, misspelt, check=False).stderr

    # Neither the test hook nor a LeaderWorkerSet makes pods here, so theirs are offered directly.
    offer = f"-n {namespace} create --dry-run=server -f -"
    for template in pods([d for d in documents if d["kind"] in ("Pod", "LeaderWorkerSet")]):
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "x"},
            "spec": template["spec"],
        }
        kubectl(offer, pod)
    del pod["spec"]["securityContext"]
    assert "violates PodSecurity" in kubectl(offer, pod, check=False).stderr


def test_credentials_and_the_commit_are_chosen_once_and_outlast_upgrades(
    kubernetes, kubectl, tmp_path
):
    """No node runs pods here, so the Job's command runs as a process, with the Job's own rights."""
    cache = tmp_path / "hub/models--team--model"
    (cache / "refs").mkdir(parents=True)
    values, seen = {"model": {"name": "team/model"}}, []

    for commit in ("a" * 40, "b" * 40):  # main moves between the two
        (cache / "refs/main").write_text(commit)
        (cache / "snapshots" / commit).mkdir(parents=True)
        where = ["--kubeconfig", kubernetes.kubeconfig]
        result = helm("upgrade --install chiasm", "values-cpu.yaml", values, *where)
        assert result.returncode == 0, result.stderr
        (job,) = json.loads(kubectl("get jobs -o json").stdout)["items"]
        pod = job["spec"]["template"]["spec"]
        config = json.loads(kubectl("config view --raw -o json").stdout)
        token = kubectl(f"create token {pod['serviceAccountName']}").stdout.strip()
        config["users"][0]["user"] = {"token": token}
        (own := tmp_path / "kubeconfig").write_text(json.dumps(config))
        env = {"KUBECONFIG": str(own), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        done = run_chiasm(*pod["containers"][0]["args"], env=users_environment(env))
        assert done.returncode == 0, done.stderr
        ours = "get secrets,configmaps -l app.kubernetes.io/name=chiasm -o json"
        seen.append([item["data"] for item in json.loads(kubectl(ours).stdout)["items"]])

    assert seen[0] == seen[1]
    credentials, pinned = seen[0]
    assert pinned == {"commit": "a" * 40}
    assert credentials.keys() == {"api-key", "redis-password", "tls.crt", "tls.key", "ca.crt"}
    assert "forbidden" in kubectl(f"--kubeconfig {own} get secrets", check=False).stderr

    (line,) = (line.strip() for line in result.stdout.splitlines() if "KEY=$(" in line)
    line = line.replace("kubectl", f"{tool('kubectl')} --kubeconfig {kubernetes.kubeconfig}")
    shown = subprocess.check_output(["sh", "-c", f'{line}; printf %s "$KEY"'])
    assert shown == base64.b64decode(credentials["api-key"])
