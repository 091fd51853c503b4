"""`chiasm serve --models`, with real engines: two revisions under one name, and a text model."""

import json

import pytest

from chiasm.models.checkpoint.files import Checkpoint
from tests.support import any_model
from tests.support.checkpoints import write_checkpoint
from tests.support.parity import ask, assert_matches
from tests.support.photos import noise
from tests.support.processes import Serve
from tests.support.references import REFERENCES
from tests.system.any_model.test_real_weights import SMOL_LM

pytestmark = [pytest.mark.engine, pytest.mark.models, pytest.mark.slow]


def test_every_answer_is_that_of_the_revision_that_it_names(tmp_path):
    folders = {
        name: write_checkpoint("smolvlm", tmp_path / name, seed)
        for seed, name in enumerate(["old", "new"])
    }
    models = [{"model": str(folder), "served_model_name": "chat"} for folder in folders.values()]
    models.append({"model": SMOL_LM, "max_num_seqs": 2})
    (file := tmp_path / "models.json").write_text(json.dumps({"models": models}))
    references = {name: REFERENCES["smolvlm"](folder) for name, folder in folders.items()}
    seen = set()
    with Serve(SMOL_LM, models=file, resizer="pillow", max_model_len=2048) as stack:
        parts = ["What is the capital of France?"]
        text_reference = any_model.reference_of(Checkpoint(SMOL_LM).folder, takes_media=False)
        any_model.assert_matches(any_model.ask(stack.wait_ready(), parts), text_reference, parts)

        # One picture for all, so that each revision could take the other's embedding from Redis.
        for number in range(8):
            parts = [noise((90, 60), 1), f"Question {number}"]
            reply = ask(stack, parts, max_tokens=4, model="chat")
            seen.add(name := reply.system_fingerprint.partition("-")[0])
            assert_matches(reply, references[name], parts)
        for name in folders:
            assert stack.metric("chiasm_encoded_units_total", model="chat", variant=name)
    assert seen == {"old", "new"}
