"""A gateway and a preprocessor with --model-from-peers, which cannot read the model's folder."""

import shutil
from contextlib import ExitStack, suppress

import httpx
import pytest

from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewayOptions
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.tools.tiny.command import TINY_MODELS
from tests.support.photos import noise, user
from tests.support.processes import Gateway, Service, wait_until
from tests.support.replies import CHAT, HELLO
from tests.support.scripted import ScriptedDecoder

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HOME": "/nonexistent"}


def status(gateway, path):
    with suppress(httpx.TransportError):
        return gateway.http.get(path).status_code


def test_they_wait_for_a_peer_with_their_model_and_then_serve_it(k25):
    name, message = "team/private", user(noise((90, 60), 4), "What is this?")
    k25.chat(message)
    with ExitStack() as running:
        start = running.enter_context
        other = start(ScriptedDecoder(k25.model, model=name, revision="older"))
        decoder = ScriptedDecoder(k25.model, model=name, revision="newer")
        options = {"env": OFFLINE, "model_from_peers": True}
        encoders = {"encoder_peers": k25.encoder.address, "redis_url": k25.redis.url}
        preparing = start(Service("preprocessor", k25.model, **options, **encoders))
        peers = {"preprocessor_peers": preparing.address}
        peers["decoder_peers"] = f"{other.address},{decoder.address}"
        gateway = start(Gateway(name, revision="newer", **options, **peers))
        wait_until(lambda: status(gateway, "/health") == 200)
        wait_until(lambda: gateway.metric("chiasm_peers", state="mismatched"))
        assert status(gateway, "/ready") == 503
        assert gateway.http.post(CHAT, json={"messages": HELLO}).status_code == 503

        start(decoder)
        assert gateway.wait_ready().chat(message).model == name
        assert "to get the model's files" in preparing.log
    assert decoder.starts[-1].token_ids == k25.decoder.starts[-1].token_ids
    assert not other.starts


@pytest.mark.parametrize("family", TINY_MODELS)
def test_the_shared_files_are_all_that_they_read(tiny, tmp_path, family):
    (tiny(family) / "private.json").write_text("{}")
    for path in Checkpoint(str(tiny(family))).shared_files():
        shutil.copy(path, tmp_path)
    (tiny(family) / "private.json").unlink()
    assert not (tmp_path / "private.json").exists()
    seen = []
    for folder in (tiny(family), tmp_path):
        model = ServedModel.load(GatewayOptions(model=str(folder)))
        prompt = model.template.render([{"role": "user", "content": [{"type": "image"}]}], {})
        ids = (model.config_id, model.tokenizer_id, model.tokenizer.encode(prompt))
        seen.append((*ids, model.sampling_defaults))
    assert seen[0] == seen[1]
