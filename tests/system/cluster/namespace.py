"""A namespace of a test's own, on the cluster that KUBECONFIG names."""

import json
import os
import secrets
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.chart import CHART
from tests.support.kubernetes import tool

OURS = "--selector app.kubernetes.io/instance=chiasm"


class Namespace:
    def __init__(self):
        self.name = f"chiasm-test-{secrets.token_hex(3)}"

    def command(self, line, *more):
        program, *words = line.split()
        return [tool(program), "--namespace", self.name, *words, *map(str, more)]

    def run(self, line, *more, **options):
        result = subprocess.run(
            self.command(line, *more), capture_output=True, text=True, **options
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def helm(self, line, *more, **options):
        """`more` wins over the ARGS of `make test-cluster`."""
        files = ["-f", CHART / "values-cpu.yaml", "-f", Path(__file__).with_name("values.yaml")]
        own = shlex.split(os.environ["CHIASM_TEST_HELM_ARGS"])
        return self.run(f"helm {line} chiasm", CHART, *files, *own, *more, **options)

    def pods_of(self, *components):
        selector = f"{OURS},app.kubernetes.io/component in ({','.join(components)})"
        items = json.loads(self.run("kubectl get pods -o json", *selector.split(" ", 1)))["items"]
        return {item["metadata"]["name"]: item for item in items}

    @contextmanager
    def created(self):
        self.run(f"kubectl create namespace {self.name}")
        try:
            restricted = "pod-security.kubernetes.io/enforce=restricted"
            self.run(f"kubectl label namespace {self.name} {restricted}")
            yield
        finally:
            print(self.run("kubectl get pods,events"))
            self.run(f"kubectl delete namespace {self.name}")
