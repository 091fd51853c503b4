"""The Helm chart, rendered by Helm itself."""

import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import typer.main
import yaml

from chiasm.cli import services
from chiasm.cli.main import build_app
from tests.support.kubernetes import tool

CHART = Path(__file__).parents[2] / "deploy/helm/chiasm"
VALUES_FILES = sorted(path.name for path in CHART.glob("values*.yaml"))
SCALED = {"autoscaling": {"enabled": True}}
BACKEND_TLS = {
    "apiVersion": "gateway.networking.k8s.io/v1",
    "kind": "BackendTLSPolicy",
    "metadata": {"name": "chiasm"},
    "spec": {
        "targetRefs": [{"group": "", "kind": "Service", "name": "chiasm-gateway"}],
        "validation": {"hostname": "example.com", "wellKnownCACertificates": "System"},
    },
}
EVERYTHING_ON = {
    "apiKeySecret": {"name": "keys"},
    "tenantsSecret": {"name": "tenants"},
    "tls": {"gatewaySecret": "https", "peerIssuer": {"name": "own"}},
    "networkPolicy": {"egress": {"enabled": True, "extraRules": [{"ports": [{"port": 6443}]}]}},
    "model": {
        "revision": "abc123",
        "servedNames": ["a", "b"],
        "tokenSecret": {"name": "hub"},
        "cacheClaim": "models",
    },
    "storage": {
        "databaseUrlSecret": {"name": "database"},
        "objectStoreUrl": "s3://bucket/chiasm",
        "credentialsSecret": "bucket",
    },
    "otlpTracesEndpoint": "http://collector:4317",
    "ingress": {"enabled": True, "host": "chiasm.example.com", "tlsSecret": "tls"},
    "httpRoute": {
        "enabled": True,
        "parentRefs": [{"name": "public"}],
        "hostnames": ["example.com"],
    },
    "extraObjects": [BACKEND_TLS],
    "monitoring": {
        "podMonitor": True,
        "alerts": True,
        "dashboard": True,
        "prometheusUrl": "http://prometheus:9090",
    },
    "loadtest": {"enabled": True},
    "gateway": SCALED | {"extraArgs": ["--max-images", 16], "podLabels": {"team": "1"}},
    "preprocessor": SCALED,
    "encoder": SCALED,
    "prefill": SCALED | {"enabled": True},
    "decoder": SCALED
    | {
        "engineArgs": ["--max-num-seqs", 8, "-cc", '{"custom_ops": ["all"]}'],
        "rdma": {"resourceName": "rdma/ib"},
    },
}


def helm(command, values_file="values.yaml", values=None, *more):
    """`command` ends where the chart's path belongs."""
    given = json.dumps({"image": {"registry": "registry.example.com"}} | (values or {}))
    words = [tool("helm"), *command.split(), CHART, "-f", CHART / values_file, "-f", "-", *more]
    return subprocess.run(words, input=given, capture_output=True, text=True, timeout=120)


def render(values_file="values.yaml", values=None):
    result = helm("template chiasm", values_file, values, "--kube-version", "1.34.0")
    assert result.returncode == 0, result.stderr
    return [document for document in yaml.safe_load_all(result.stdout) if document]


def of_kind(documents, kind):
    return {
        d["metadata"]["name"].removeprefix("chiasm-"): d for d in documents if d["kind"] == kind
    }


def pods(node):
    """Every pod and pod template, wherever it is nested."""
    if isinstance(node, dict) and "containers" in node.get("spec", ()):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from pods(child)


def containers(documents):
    return {
        pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod["spec"]["containers"][0]
        for pod in pods(documents)
    }


def variables_of(container):
    return {variable["name"]: variable for variable in container["env"] or ()}


SECRETS = {"CHIASM_API_KEY": "one,two", "CHIASM_REDIS_URL": "rediss://:word@cache:6380"}
FROM_LEADER_WORKER_SET = {"$(LWS_WORKER_INDEX)": "1", "$(LWS_LEADER_ADDRESS)": "leader"}


def accepted(container):
    """The settings or parameters that the real command line makes of a container."""
    variables = {}
    for variable in container["env"] or ():
        value = variable.get("value") or SECRETS.get(variable["name"], "secret")
        for reference, replacement in FROM_LEADER_WORKER_SET.items():
            value = value.replace(reference, replacement)
        variables[variable["name"]] = value
    name, *arguments = container["args"]
    command = typer.main.get_command(build_app(name)).commands[name]
    with mock.patch.dict(os.environ, variables), mock.patch.object(services, "run_service") as run:
        context = command.make_context(name, arguments)
        if name in ("ask", "verify", "loadtest", "prepare-release"):
            known, result = {parameter.envvar for parameter in command.params}, context.params
            known.add("CHIASM_URL")  # verify reads it only without a model
        else:
            command.invoke(context)
            result = run.call_args.args[1]
            known = {f"CHIASM_{field.upper()}" for field in type(result).model_fields}
    # A variable that nothing reads would be ignored without a word.
    assert variables.keys() - {"HF_TOKEN", "SSL_CERT_FILE"} <= known
    return result
