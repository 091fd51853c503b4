import base64
import json
import sysconfig
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewayOptions
from chiasm.models.byte_level import from_byte_level
from chiasm.runtime.errors import StartupError
from tests.support.checkpoints import write_checkpoint
from tests.support.references import kimi_tiktoken

pytestmark = pytest.mark.models

PIECES = st.sampled_from(
    [
        *["the", " return", "Self", "HTTPServer", "n't", "'S", "'ll", "'ſ", "é", "e\u0301", "ǅ"],
        *["你好", "世界", "々", "〇", "かな", "한글", "٣", "12345", "½", "👩‍👩‍👧", "。", "--", "_"],
        *[" ", "   ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "\u0085", "\x1c", "\u2028", "\0"],
        *["<|media_pad|>", "<think>", "[EOS]", "◁think▷"],
    ]
)
TEXTS = st.lists(PIECES | st.text(max_size=3), max_size=12).map("".join)


def load(folder):
    return ServedModel.load(GatewayOptions(model=str(folder)))


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """163,584 ranks, as published. The first 6,000 are trained, so that merges compete."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    lines = [line for path in sources for line in path.read_text().splitlines(keepends=True)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(
        lines + ["你好世界。かな한글 12345\n\n\r\n"] * 200,
        trainers.BpeTrainer(vocab_size=6000, initial_alphabet=alphabet, show_progress=False),
    )
    tokens = [from_byte_level(trained.id_to_token(rank)) for rank in range(6000)]
    tokens += [b"\xff%d" % rank for rank in range(6000, 163584)]

    folder = write_checkpoint("kimi-k2.5", tmp_path_factory.mktemp("full"))
    (folder / "tiktoken.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    )
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    named = settings["added_tokens_decoder"]
    shift = 163584 - min(map(int, named))
    settings["added_tokens_decoder"] = {int(i) + shift: token for i, token in named.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"media_placeholder_token_id": 163605}))
    return load(folder).tokenizer, kimi_tiktoken(folder)


@settings(max_examples=1500)
@given(TEXTS)
@example(" " * 20_000 + "a")
@example("x" * 20_000)
def test_it_agrees_with_tiktoken(full_size, text):
    ours, theirs = full_size
    assert ours.encode(text) == theirs.encode_ordinary(text)
    assert ours.encode(ours.mark(text)) == theirs.encode(text, allowed_special="all")
    assert b"".join(map(ours.token_bytes, ours.encode(text))) == text.encode()


@pytest.mark.parametrize("run", [" ", "\n", "a", "A", "好", "-"])
def test_a_very_long_run_is_survived(full_size, run):
    ours, _ = full_size
    text = run * 1_000_000 + "x"
    assert b"".join(map(ours.token_bytes, ours.encode(text))) == text.encode()


def test_special_ids_keep_their_gaps(full_size):
    ours, _ = full_size
    text = "[BOS]<|im_end|><|im_system|><|tool_call_end|><|im_middle|><|media_pad|></think>[PAD]"
    expected = [163584, 163586, 163594, 163599, 163601, 163605, 163607, 163839]
    assert ours.encode(ours.mark(text)) == expected
    assert [token_id in ours.special_ids for token_id in (163605, 163607)] == [True, False]


def test_a_placeholder_id_that_differs_names_both(tiny, tmp_path):
    actual = kimi_tiktoken(tiny("kimi-vl")).encode_single_token("<|media_pad|>")
    write_checkpoint("kimi-vl", tmp_path, config={"media_placeholder_token_id": actual - 3})
    with pytest.raises(StartupError, match=f"id {actual - 3} in config.json, but {actual} in the"):
        load(tmp_path)
