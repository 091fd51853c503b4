"""The certificate that a Helm release makes for itself, between real services."""

from chiasm.tools.prepare_release import new_credentials
from chiasm.wire.rpc.tls import FILES
from tests.support.processes import Gateway, wait_until
from tests.support.replies import HELLO
from tests.support.scripted import ScriptedDecoder


def release(folder):
    folder.mkdir()
    credentials = new_credentials()
    for name in FILES:
        (folder / name).write_bytes(credentials[name])
    return folder


def test_a_release_trusts_itself_and_no_other(tiny, tmp_path):
    model, ours, theirs = tiny("smolvlm"), release(tmp_path / "a"), release(tmp_path / "b")
    with (
        ScriptedDecoder(model, tls_dir=ours) as own,
        ScriptedDecoder(model, tls_dir=theirs) as other,
    ):
        peers = f"{own.address},{other.address}"
        with Gateway(model, decoder_peers=peers, peer_tls_dir=ours) as gateway:
            wait_until(lambda: f"no TLS with the decoder at {other.address}" in gateway.log)
            gateway.wait_for_decoders()
            assert gateway.chat(*HELLO).choices[0].message.content == "ok"
