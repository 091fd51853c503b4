"""Each values file, on a real API server that enforces Pod Security "restricted"."""

import json
import os

import pytest

from tests.support.chart import EVERYTHING_ON, VALUES_FILES, helm, of_kind, pods, render
from tests.support.processes import wait_until

pytestmark = pytest.mark.kubernetes

# Their controllers are not here. Unless `make test-crds` gives their schemas, they are only stored.
CRDS = os.environ.get("CHIASM_TEST_CRDS")
FOREIGN_KINDS = [
    ("cert-manager.io", "v1", "Certificate"),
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
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{names['plural']}.{group}"},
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
    wait_until(lambda: created() == {*of_kind(documents, "Deployment"), "loadtest"}, 60)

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


def test_an_upgrade_keeps_the_password_of_redis(kubernetes, kubectl):
    passwords = []
    for _ in range(2):
        where = ["--kubeconfig", kubernetes.kubeconfig]
        assert helm("upgrade --install chiasm", "values-cpu.yaml", {}, *where).returncode == 0
        passwords.append(json.loads(kubectl("get secret chiasm-redis -o json").stdout)["data"])
    assert passwords[0] == passwords[1]
    assert of_kind(render(), "Secret")["redis"]["data"] != passwords[0]
