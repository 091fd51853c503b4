"""A gateway whose list of models a test can change."""

import json
from contextlib import suppress

import httpx

from chiasm.runtime.host.machine import free_port
from tests.support.processes import Gateway, wait_until


def entry(decoder, name, **more):
    """A scripted decoder's entry. Unless `more` names a preprocessor, its is down."""
    peers = {"decoder_peers": decoder.address, "preprocessor_peers": f"127.0.0.1:{free_port()}"}
    return {"model": decoder.model, "id": name, "served_model_name": [name], **peers, **more}


class FleetGateway(Gateway):
    def __init__(self, folder, models, **options):
        self.file = folder / "models.yaml"
        self.lists(*models)
        super().__init__("", models=self.file, **options)

    def lists(self, *models):
        """Replaces the file whole, as Kubernetes does."""
        (draft := self.file.with_suffix(".new")).write_text(json.dumps({"models": models}))
        draft.replace(self.file)

    def cards(self):
        with suppress(httpx.TransportError):
            return {card["id"]: card for card in self.http.get("/v1/models").json()["data"]}
        return {}

    def variants(self):
        return {v["id"]: v for card in self.cards().values() for v in card["variants"]}

    def wait_for(self, *ids):
        """Until each of these variants has a decoder."""

        def found():
            assert self.process.poll() is None, self.log
            variants = self.variants()
            return all(variants.get(name, {}).get("system_fingerprint") for name in ids)

        wait_until(found, 60, ids)
        return self
