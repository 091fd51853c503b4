"""A gateway among decoders that differ, as during a rolling update."""

from contextlib import ExitStack

from chiasm.wire.rpc import server
from tests.support.photos import user
from tests.support.processes import Gateway, wait_until
from tests.support.replies import CHAT, error_of
from tests.support.scripted import ScriptedDecoder


def test_a_peer_with_another_protocol_gets_no_work(tiny, monkeypatch):
    model = tiny("smolvlm")
    other, same = ScriptedDecoder(model), ScriptedDecoder(model)
    monkeypatch.setattr(server, "PROTOCOL", 0)  # as a peer that leaves the field unset
    with other, Gateway(model, decoder_peers=f"{other.address},{same.address}") as gateway:
        wait_until(lambda: "its protocol is 0, not" in gateway.log, 60)
        assert gateway.metric("chiasm_peers", role="decoder", state="mismatched") == 1
        refusal = error_of(gateway.http.post(CHAT, json={"messages": [user("Hi")]}), 503)
        assert "another release" in refusal["message"]
        monkeypatch.undo()
        with same:
            gateway.wait_for_decoders(1)
            for number in range(8):
                gateway.chat(user(str(number)))
    assert (len(other.starts), len(same.starts)) == (0, 8)


def test_the_context_length_can_change_in_a_rolling_update(tiny):
    model = tiny("smolvlm")
    shorter, longer = ScriptedDecoder(model, 1024), ScriptedDecoder(model, 2048)

    def ask(number, num_words):
        body = {"messages": [user(str(number) + " one" * num_words)], "max_tokens": 1}
        return gateway.http.post(CHAT, json=body)

    def context():
        return gateway.client.models.list().data[0].max_model_len

    peers = f"{shorter.address},{longer.address}"
    with Gateway(model, decoder_peers=peers) as gateway, ExitStack() as staying:
        with shorter:
            gateway.wait_for_decoders(1)
            assert error_of(ask(0, 1500))["code"] == "context_length_exceeded"
            staying.enter_context(longer)
            gateway.wait_for_decoders(2)
            assert context() == 1024
            assert all(ask(number, 1500).is_success for number in range(20))
            assert (len(shorter.starts), len(longer.starts)) == (0, 20)
            assert all(ask(number, 10).is_success for number in range(30))
            assert 0 < len(shorter.starts) < 30
        gateway.wait_for_decoders(1)
        assert context() == 2048
