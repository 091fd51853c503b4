"""One release's life, on the cluster that KUBECONFIG names. The tests run in order."""

import base64
import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.photos import file_of, photo
from tests.support.processes import wait_until
from tests.system.cluster.namespace import OURS, Namespace

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]

CAT = base64.b64encode(file_of(photo("chelsea"), "JPEG")).decode()

namespace = Namespace()
run, pods_of = namespace.run, namespace.pods_of


def helm(line):
    tenants = ["--set", "tenantsSecret.name=tenants"]
    return namespace.helm(line, *tenants, "--set", f"test.imageBase64={CAT}")


def metric(pod, port, name):
    path = f"/api/v1/namespaces/{namespace.name}/pods/{pod}:{port}/proxy/metrics"
    page = run(f"kubectl get --raw {path}")
    families = text_string_to_metric_families(page)
    return sum(s.value for family in families for s in family.samples if s.name == name)


def wait_for_requests(count):
    def served():
        return sum(metric(pod, 9000, "chiasm_requests_total") for pod in pods_of("gateway"))

    goal = served() + count
    wait_until(lambda: served() >= goal, 300, "requests to finish")


@contextmanager
def load():
    """The chart's load-test Job, outside the release so that an upgrade leaves it running."""
    job = helm("template --set loadtest.enabled=true --show-only templates/loadtest.yaml")
    run("kubectl create -f -", input=job)
    try:
        wait_for_requests(3)
        yield
        wait_for_requests(6)
        (pod,) = pods_of("loadtest")
        run(f"kubectl exec {pod} -- sh -c", "kill 1")
        wait_until(lambda: pods_of("loadtest")[pod]["status"]["phase"] != "Running", 120)
        log = run(f"kubectl logs {pod}")
    finally:
        run("kubectl delete --cascade=foreground -f -", input=job)
    result, _ = json.JSONDecoder().raw_decode(log[log.index("{\n") :])
    print(f"{result['completed']} completed, failures: {result['failures']}")
    assert result["completed"] >= 9
    assert result["failures"] == {}


def set_tenants_key(key):
    tenants = json.dumps({"tenants": [{"name": "search", "keys": [key]}]})
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tenants"}}
    run("kubectl apply -f -", input=json.dumps(secret | {"stringData": {"tenants.yaml": tenants}}))


@pytest.fixture(scope="module", autouse=True)
def release():
    with namespace.created():
        set_tenants_key("first")
        helm("install --wait --timeout 15m")
        yield


def test_helm_test_sees_a_cat():
    assert "Succeeded" in run("helm test chiasm --timeout 15m")


def test_a_pod_without_a_certificate_or_a_password_is_turned_away():
    (pod,) = yaml.safe_load_all(helm("template --show-only templates/tests/ask.yaml"))
    pod["metadata"] = {"name": "stranger"}
    pod["spec"]["containers"][0] |= {"command": ["sleep", "600"], "args": []}
    run("kubectl create -f -", input=json.dumps(pod))
    run("kubectl wait --for condition=Ready pod/stranger --timeout 2m")
    (ours,) = pods_of("preprocessor")
    authority = run(f"kubectl exec {ours} -- cat /etc/chiasm/peers/ca.crt")
    script = Path(__file__).with_name("knock.py").read_text()
    outcomes = [
        run(f"kubectl exec {p} -- python -c", script, authority) for p in (ours, "stranger")
    ]
    run("kubectl delete pod stranger --now")
    assert [text.split() for text in outcomes] == [["in"] * 4, ["out"] * 4]


def test_a_tenants_key_changes_without_a_restart():
    (gateway,) = pods_of("gateway")
    script = (
        "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', 8000);"
        "c.request('GET', '/v1/models', headers={'x-api-key': sys.argv[1]});"
        "print(c.getresponse().status)"
    )

    def statuses():
        keys = ("first", "second")
        return [int(run(f"kubectl exec {gateway} -- python -c", script, key)) for key in keys]

    assert statuses() == [200, 401]
    set_tenants_key("second")
    wait_until(lambda: statuses() == [401, 200], 200, "the kubelet to update the Secret")


def test_a_second_encoder_gets_work():
    before = pods_of("encoder").keys()
    with load():
        helm("upgrade --wait --timeout 10m --set encoder.replicas=2")
        (new,) = pods_of("encoder").keys() - before
        wait_until(lambda: metric(new, 9002, "chiasm_encoded_units_total"), 300)


def test_a_prefiller_gets_work_and_its_loss_fails_no_request():
    prefill = {"enabled": True, "image": "cpu", "cpu": 0.1, "memory": "4Gi", "gpu": {"count": 0}}
    values = {"prefill": prefill, "gateway.extraArgs": ["--max-decoder-prefill-tokens", "32"]}
    changes = [f"--set-json {k}={json.dumps(v, separators=(',', ':'))}" for k, v in values.items()]
    before = pods_of("gateway", "decoder").keys()
    helm(f"upgrade --wait --timeout 15m {' '.join(changes)}")
    wait_until(lambda: before.isdisjoint(pods_of("gateway", "decoder")), 300, "the old pods to go")
    assert "Succeeded" in run("helm test chiasm --timeout 15m")
    (decoder,) = pods_of("decoder")
    assert metric(decoder, 9003, "vllm:nixl_bytes_transferred_count") > 0
    assert metric(decoder, 9003, "vllm:nixl_num_failed_transfers_total") == 0
    with load():
        run("kubectl delete pod --grace-period 0 --force", *pods_of("prefill"))


def test_a_rolling_upgrade_and_the_loss_of_redis_fail_no_request():
    roles = ("gateway", "preprocessor", "encoder", "decoder")
    changed = ",".join(f"{role}.podAnnotations.round=two" for role in roles)
    before = pods_of(*roles).keys()
    with load():
        helm(f"upgrade --wait --timeout 15m --set {changed}")
        wait_until(lambda: before.isdisjoint(pods_of(*roles)), 300, "the old pods to go")
        run("kubectl delete pod", *pods_of("redis"))
        (encoder,) = pods_of("encoder")
        wait_for_requests(6)
        wait_until(lambda: metric(encoder, 9002, "chiasm_cache_up"), 120, "caching to resume")
    for pod in pods_of(*roles).values():
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


def test_uninstalling_leaves_nothing():
    kinds = ",".join(run("kubectl api-resources --namespaced --verbs list -o name").split())
    assert run(f"kubectl get {kinds} {OURS} -o name")
    run("helm uninstall chiasm --wait --cascade foreground")
    wait_until(lambda: not run(f"kubectl get {kinds} {OURS} -o name"), 200)
    assert run("kubectl get secrets -o name").split() == ["secret/tenants"]
