"""What platform teams ask of a chart: routes, digests, user ids and address families."""

import os
import subprocess

import pytest
import yaml

from tests.support.chart import (
    CHART,
    EVERYTHING_ON,
    accepted,
    containers,
    helm,
    of_kind,
    pods,
    render,
)

pytestmark = pytest.mark.kubernetes

DIGESTS = {"small": f"sha256:{'a' * 64}", "gpu": f"sha256:{'b' * 64}"}
# It pushes as docker does, or as podman and buildah do.
BUILDER = f"""#!/bin/sh
case "$*" in *chiasm-small*) digest={DIGESTS["small"]} ;; *) digest={DIGESTS["gpu"]} ;; esac
case "$1 $2" in
  "push --digestfile") printf %s $digest >"$3" ;;
  push*) echo "0.1.0: digest: $digest size: 528" ;;
esac
"""


@pytest.mark.parametrize("builder", ["docker", "podman"])
def test_each_image_is_pinned_by_the_digest_that_its_push_gave(tmp_path, builder):
    (tmp_path / builder).write_text(BUILDER)
    (tmp_path / builder).chmod(0o755)
    command = ["make", "-s", "images", "REGISTRY=registry.example.com", f"CONTAINER={builder}"]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output(command, cwd=CHART.parents[2], env=env)
    images = {n: c["image"] for n, c in containers(render(values=yaml.safe_load(printed))).items()}
    assert images["gateway"] == f"registry.example.com/chiasm-small@{DIGESTS['small']}"
    assert images["decoder"] == f"registry.example.com/chiasm-gpu@{DIGESTS['gpu']}"
    assert images["prepare"] == images["test"] == images["gateway"]


def test_a_route_has_the_ingress_paths_and_lets_streams_last():
    documents = render(values=EVERYTHING_ON)
    (rule,) = of_kind(documents, "HTTPRoute")["gateway"]["spec"]["rules"]
    (ingress,) = of_kind(documents, "Ingress")["gateway"]["spec"]["rules"]
    kinds = {match["path"]["value"]: match["path"]["type"] for match in rule["matches"]}
    assert [*kinds] == [path["path"] for path in ingress["http"]["paths"]]
    assert (kinds["/"], kinds["/v1"], rule["timeouts"]) == (
        "Exact",
        "PathPrefix",
        {"request": "3600s"},
    )
    assert rule["backendRefs"] == [{"name": "chiasm-gateway", "port": 8000}]


@pytest.mark.parametrize(
    ("apis", "values", "ids"),
    [
        ("", {}, {"runAsUser": 10001, "runAsGroup": 10001, "fsGroup": 10001}),
        ("security.openshift.io/v1", {}, {}),
        ("security.openshift.io/v1", {"fsGroup": 7}, {"fsGroup": 7}),
        (
            "",
            {"runAsUser": 1000690000},
            {"runAsUser": 1000690000, "runAsGroup": 10001, "fsGroup": 10001},
        ),
    ],
)
def test_openshift_or_the_values_choose_the_ids(apis, values, ids):
    given = EVERYTHING_ON | {"podSecurityContext": values}
    result = helm(
        "template", "values.yaml", given, "--kube-version=1.34.0", f"--api-versions={apis}"
    )
    found = list(pods(list(yaml.safe_load_all(result.stdout))))
    assert len(found) > 6
    for context in (pod["spec"]["securityContext"] for pod in found):
        assert {k: v for k, v in context.items() if type(v) is int} == ids
        assert context["runAsNonRoot"]


def test_every_service_listens_on_both_address_families():
    documents = render("values-kimi-vl.yaml")
    for role in ("gateway", "preprocessor", "encoder", "decoder"):
        assert accepted(containers(documents)[role]).host == "::"
    assert of_kind(documents, "Service")["gateway"]["spec"]["ipFamilyPolicy"] == "PreferDualStack"


def test_storage_is_shared_or_off():
    gateway = accepted(containers(render())["gateway"])
    assert not any([gateway.data_dir, gateway.database_url, gateway.object_store_url])
    found = containers(render(values=EVERYTHING_ON))
    assert accepted(found["gateway"]).database_url
    assert [name for name, container in found.items() if "envFrom" in container] == ["gateway"]
    for values, complaint in (
        ({"storage": {"objectStoreUrl": "s3://bucket"}}, "Set both"),
        ({"gateway": {"extraArgs": ["--data-dir", "/tmp"]}}, "files of its own"),
    ):
        result = helm("template chiasm", "values.yaml", values, "--kube-version", "1.34.0")
        assert complaint in result.stderr
