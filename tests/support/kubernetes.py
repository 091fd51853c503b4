"""A real Kubernetes control plane on loopback. It has no node, so pods are created but not run."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chiasm.runtime.host.machine import free_port
from tests.support.processes import Process, flags, wait_until

TOOLS = Path(
    os.environ.get("KUBERNETES_TOOLS", Path(__file__).parents[2] / ".tools/kubernetes/bin")
)


def tool(name):
    assert (TOOLS / name).exists(), f"{name} is missing; run scripts/get-kubernetes-tools"
    return str(TOOLS / name)


class ControlPlane:
    def __init__(self, folder, start):
        self._folder, self._port = folder, free_port()
        key, tokens = folder / "accounts.key", folder / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        tokens.write_text("admin,admin,1,system:masters\nwatcher,watcher,2\n")
        self.kubeconfig = self.kubeconfig_of("admin")
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        storage = flags(
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
        )
        start(Process([tool("etcd"), *storage]))
        serving = flags(
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=self._port,
            cert_dir=folder,
            token_auth_file=tokens,
            authorization_mode="RBAC",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=key,
            service_account_signing_key_file=key,
        )
        # This etcd is too old for the watch cache.
        self.api_server = start(Process([tool("kube-apiserver"), *serving, "--watch-cache=false"]))
        self.wait_ready()
        controllers = flags(
            kubeconfig=self.kubeconfig, secure_port=0, flex_volume_plugin_dir=folder
        )
        start(Process([tool("kube-controller-manager"), *controllers, "--leader-elect=false"]))

    def kubeconfig_of(self, user):
        server = {"server": f"https://127.0.0.1:{self._port}"}
        server["certificate-authority"] = str(self._folder / "apiserver.crt")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": {"token": user}}],
        }
        path = self._folder / f"{user}.kubeconfig"
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        return str(path)

    def run(self, program, *arguments, check=True, **options):
        command = [tool(program), "--kubeconfig", self.kubeconfig, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert not (check and result.returncode), result.stderr
        return result

    def wait_ready(self):
        wait_until(
            lambda: not self.run("kubectl", "get", "--raw", "/readyz", check=False).returncode, 120
        )


@contextmanager
def control_plane(folder):
    with ExitStack() as running:
        yield ControlPlane(folder, running.enter_context)
