"""The chart's default layout, on a CPU: an encoder inside the decoder."""

import pytest

from chiasm.runtime.host.machine import free_port
from tests.support.parity import ask, assert_matches
from tests.support.photos import photo
from tests.support.processes import Gateway, Service, wait_until

pytestmark = pytest.mark.engine


def assert_serves(model, reference, decoder, encoder_address):
    parts = [photo("chelsea"), "Describe this."]
    with Service("preprocessor", model, encoder_peers=encoder_address) as preprocessor:
        peers = {"preprocessor_peers": preprocessor.address, "decoder_peers": decoder.address}
        with Gateway(model, resizer="pillow", **peers) as gateway:
            decoder.wait_ready()
            preprocessor.wait_ready()
            wait_until(lambda: preprocessor.metric("chiasm_peers", state="ready"))
            assert_matches(ask(gateway.wait_ready(), parts), reference, parts)


@pytest.mark.slow
def test_a_decoder_with_its_encoder(tiny, reference, redis):
    model, port = tiny("kimi-vl"), free_port()
    options = {"with_encoder": True, "encoder_port": port, "redis_url": redis.url}
    with Service("decoder", model, max_model_len=1024, **options) as decoder:
        assert_serves(model, reference("kimi-vl"), decoder, f"127.0.0.1:{port}")
        assert decoder.metric("chiasm_encoded_units_total") == 1
        assert decoder.metric("chiasm_decoder_units_total", origin="cache") == 1
        decoder.process.terminate()
        assert decoder.process.wait(30) == 0
