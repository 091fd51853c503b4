"""Fills in what a Helm release must choose once: its credentials, and its model's commit.

The chart renders the Secret and the ConfigMap empty, so that every rendering is the same. What they
already hold is kept.
"""

import secrets
from base64 import b64encode
from typing import Annotated, Any

from kubernetes import client
from typer import Argument, Option

from chiasm.models.checkpoint.files import ModelFiles
from chiasm.runtime.errors import StartupError
from chiasm.tools.options import Model, Revision
from chiasm.wire.discovery.kubernetes_api import connect
from chiasm.wire.rpc.certificate import self_signed

PEER_NAME = "chiasm"


def prepare_release(
    model: Model,
    secret: Annotated[str, Argument(help="Secret that gets the credentials.")],
    config_map: Annotated[str | None, Option(help="ConfigMap that gets the commit.")] = None,
    revision: Revision = None,
) -> None:
    """The Helm chart runs this once for each installation and upgrade."""
    api_client, namespace = connect("prepare the release")
    api = client.CoreV1Api(api_client)
    try:
        found = api.read_namespaced_secret(secret, namespace)
        made = {name: b64encode(value).decode() for name, value in new_credentials().items()}
        api.patch_namespaced_secret(secret, namespace, _filled(found, made))
        print(f"The Secret {secret} has its credentials.")
        if config_map:
            found = api.read_namespaced_config_map(config_map, namespace)
            commit = (found.data or {}).get("commit") or ModelFiles(model, revision).commit
            api.patch_namespaced_config_map(
                config_map, namespace, _filled(found, {"commit": commit})
            )
            print(f"Every pod reads {model} at the commit {commit}.")
    except client.ApiException as error:
        raise StartupError(f"cannot prepare the release: {error.body}") from None


def new_credentials() -> dict[str, bytes]:
    words = {name: secrets.token_hex(24).encode() for name in ("api-key", "redis-password")}
    return words | self_signed(PEER_NAME)


def _filled(found: Any, data: dict[str, Any]) -> dict[str, object]:
    """A patch that adds what is missing. It fails if another has changed the object meanwhile."""
    version = {"resourceVersion": found.metadata.resource_version}
    return {"metadata": version, "data": data | (found.data or {})}
