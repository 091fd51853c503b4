"""The connection to Kubernetes' API server, from a pod or by KUBECONFIG."""

import os
from pathlib import Path

from kubernetes import client, config

from chiasm.runtime.errors import StartupError

OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def connect(purpose: str) -> tuple[client.ApiClient, str]:
    """A client, and the namespace to use unless another is named."""
    settings, namespace = client.Configuration(), "default"
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(settings)
            namespace = OWN_NAMESPACE.read_text().strip()
        else:
            config.load_kube_config(os.environ.get("KUBECONFIG"), None, settings)
    except (config.ConfigException, OSError) as error:
        raise StartupError(f"cannot {purpose}: {error}") from None
    return client.ApiClient(settings), namespace
