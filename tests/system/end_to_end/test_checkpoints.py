"""Checkpoints as people have them: re-saved, offline, with adapters, and with a draft model."""

import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from chiasm.runtime.settings import DEFAULT_MODEL
from tests.support.checkpoints import write_checkpoint
from tests.support.documents import file_part, pdf
from tests.support.engines import GPU_RUNNER
from tests.support.finetunes import PROJECTIONS, resave, write_adapter, write_eagle3
from tests.support.parity import ask, assert_greedy_within_rounding, assert_matches
from tests.support.photos import noise, photo, user
from tests.support.processes import Serve
from tests.support.references import REFERENCES, Idefics3Reference, SmolVlmReference

pytestmark = pytest.mark.engine
PARTS = [noise((260, 150)), "Describe this."]


@pytest.fixture
def offline():
    """The variables of a machine without a network. No call may reach its stand-in for the hub."""
    calls = []

    class Hub(http.server.ThreadingHTTPServer):
        def verify_request(self, request, address):
            calls.append(address)
            return False

    with Hub(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as hub:
        threading.Thread(target=hub.serve_forever).start()
        yield {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        hub.shutdown()
    assert not calls


@pytest.mark.slow
def test_real_smolvlm_resaved_offline_and_with_adapters(
    smolvlm, smolvlm_reference, offline, tmp_path
):
    folder = resave(smolvlm, tmp_path / "model")
    references = {str(folder): smolvlm_reference}
    for seed, (name, rank) in enumerate({"first": 4, "second": 24}.items()):
        references[name] = SmolVlmReference(smolvlm)
        targets = rf".*text_model.*\.{PROJECTIONS}"
        write_adapter(references[name].model, tmp_path / name, targets, seed, rank, scale=0.01)
    adapters = f"first={tmp_path / 'first'},second={tmp_path / 'second'}"
    parts, options = [photo("chelsea"), "What animal is this?"], {"do_image_splitting": False}

    with Serve(
        folder, resizer="pillow", env=offline, lora_modules=adapters, max_model_len=1024
    ) as stack:
        stack.wait_ready()
        assert [model.id for model in stack.client.models.list()] == list(references)

        def answer(name):
            return ask(stack, parts, model=name, mm_processor_kwargs=options)

        # Each is asked after another has filled the prefix cache with the same prompt.
        alone = {name: answer(name) for name in references}
        assert "cat" in alone[str(folder)].choices[0].message.content.lower()
        assert not any(r.usage.prompt_tokens_details.cached_tokens for r in alone.values())
        with ThreadPoolExecutor(3) as pool:
            together = dict(zip(references, pool.map(answer, references), strict=True))
        assert all(r.usage.prompt_tokens_details.cached_tokens for r in together.values())
        assert stack.metric("chiasm_encoded_units_total") == 1
        with pytest.raises(openai.NotFoundError, match="first, second"):
            stack.chat(user("Hi"), model="third")

    for name, reference in references.items():
        assert alone[name].model == name
        assert_matches(alone[name], reference, parts, **options)
        assert_matches(together[name], reference, parts, **options)
    with pytest.raises(AssertionError, match="log-probabilities"):
        assert_matches(alone["first"], smolvlm_reference, parts, **options)


@pytest.mark.slow
def test_a_hub_id_starts_offline_from_a_filled_cache(smolvlm, offline):
    with Serve(DEFAULT_MODEL, env=offline, max_model_len=1024) as stack:
        reply = stack.wait_ready().chat(user(photo("chelsea"), "What is this?", detail="low"))
    assert "cat" in reply.choices[0].message.content.lower()


@pytest.mark.large
@pytest.mark.parametrize("family", ["kimi-k2.5", "aria", "qwen3-vl-moe", "qwen3.5-moe"])
def test_a_resaved_checkpoint_answers_as_the_original(tiny, reference, family, tmp_path):
    with Serve(resave(tiny(family), tmp_path), resizer="pillow", max_model_len=1024) as stack:
        assert_matches(ask(stack.wait_ready(), PARTS), reference(family), PARTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layers"),
    [("qwen3-vl", PROJECTIONS), ("qwen3.5", f"({PROJECTIONS}|in_proj_(qkv|z|a|b)|out_proj)")],
)
def test_qwen_with_tied_embeddings_and_an_adapter(family, layers, tmp_path):
    """The small published checkpoints are tied."""
    tied = {"tie_word_embeddings": True}
    folder = write_checkpoint(family, tmp_path / "model", config=tied | {"text_config": tied})
    base, adapted = REFERENCES[family](folder), REFERENCES[family](folder)
    write_adapter(adapted.model, tmp_path / "mine", rf".*language_model.*\.{layers}")
    with Serve(
        folder, resizer="pillow", lora_modules=f"mine={tmp_path / 'mine'}", max_model_len=1024
    ) as stack:
        assert_matches(ask(stack.wait_ready(), PARTS), base, PARTS)
        reply = ask(stack, PARTS, model="mine")
    assert_matches(reply, adapted, PARTS)
    with pytest.raises(AssertionError, match="log-probabilities"):
        assert_matches(reply, base, PARTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["kimi-vl", *(pytest.param(f, marks=pytest.mark.large) for f in ("kimi-k2.5", "aria"))],
)
def test_a_model_with_experts_and_an_adapter(tiny, family, tmp_path):
    adapted = REFERENCES[family](tiny(family))
    write_adapter(adapted.model, tmp_path, r".*language_model.*\.(q|o)_proj")
    options = {"resizer": "pillow", "lora_modules": f"mine={tmp_path}", "max_model_len": 1024}
    with Serve(tiny(family), **options) as stack:
        reply, plain = (ask(stack.wait_ready(), PARTS, model=name) for name in ("mine", None))
    assert_matches(reply, adapted, PARTS)
    with pytest.raises(AssertionError, match="log-probabilities"):
        assert_matches(plain, adapted, PARTS)


def speculating(folder, **config):
    """Only the GPU's model runner speculates."""
    options = {"speculative_config": json.dumps({"num_speculative_tokens": 2} | config)}
    return Serve(folder, env=GPU_RUNNER, resizer="pillow", max_model_len=1024, **options)


@pytest.mark.slow
def test_speculation_from_ngrams_changes_no_answer(tiny, reference):
    parts = [noise((260, 150)), "one two one two one two"]
    ngrams = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with speculating(tiny("qwen3-vl"), **ngrams) as stack:
        reply = ask(stack.wait_ready(), parts, max_tokens=40)
        assert stack.metric("vllm:spec_decode_num_draft_tokens_total") > 0
    assert_matches(reply, reference("qwen3-vl"), parts)


@pytest.mark.slow
def test_speculation_with_qwens_own_draft_head(tiny, reference):
    with speculating(tiny("qwen3.5"), method="mtp") as stack:
        reply = ask(stack.wait_ready(), PARTS)
        assert stack.metric("vllm:spec_decode_num_draft_tokens_total") > 0
    assert_matches(reply, reference("qwen3.5"), PARTS)


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_kimi_in_half_precision(tiny, reference, dtype):
    parts = [noise((460, 350)), "Describe this."]
    with Serve(tiny("kimi-vl"), resizer="pillow", dtype=dtype, max_model_len=1024) as stack:
        replies = [ask(stack.wait_ready(), parts) for _ in range(2)]
    for reply in replies:
        # Rounding may also swap two experts that score alike, which gives quite another token.
        margins = reference("kimi-vl").expert_margins(parts, reply.choices[0].token_ids)
        clear = margins > torch.finfo(getattr(torch, dtype)).eps
        assert clear.sum() >= 10
        assert_greedy_within_rounding(reply, reference("kimi-vl"), parts, clear)


@pytest.mark.slow
def test_qwen_in_bfloat16_goes_on_from_a_state_that_was_saved_within_a_step(tiny, reference):
    """In this dtype alone, vLLM leaves it to the operator to save such states."""
    words = " ".join(f"word {n * n}" for n in range(40))
    options = {"dtype": "bfloat16", "max_model_len": 2048, "long_prefill_token_threshold": 2048}
    with Serve(tiny("qwen3.5"), **options) as stack:
        cold, warm = (ask(stack.wait_ready(), [words], max_tokens=4) for _ in range(2))
    assert warm.usage.prompt_tokens_details.cached_tokens
    for reply in (cold, warm):
        assert_greedy_within_rounding(reply, reference("qwen3.5"), [words])
    first, second = ([t.logprob for t in r.choices[0].logprobs.content] for r in (cold, warm))
    assert first[0] == pytest.approx(second[0], abs=0.03)


@pytest.mark.large
def test_speculation_with_eagle3_changes_no_answer(tmp_path):
    layers = {"text_config": {"num_hidden_layers": 8}}  # EAGLE3 reads three of them
    folder = write_checkpoint("qwen3-vl", tmp_path / "model", config=layers)
    draft = write_eagle3(folder, tmp_path / "draft")
    with speculating(folder, method="eagle3", model=str(draft)) as stack:
        reply = ask(stack.wait_ready(), PARTS)
        assert stack.metric("vllm:spec_decode_num_draft_tokens_total") > 0
    assert_matches(reply, REFERENCES["qwen3-vl"](folder), PARTS)


def memo(heading):
    """A page with words of its own in each quarter."""

    def draw(canvas):
        canvas.setFont("Helvetica-Bold", 22)
        canvas.drawString(40, 360, heading)
        canvas.setFont("Helvetica", 11)
        for row, verb in enumerate(["reviewed", "discussed", "revised", "approved", "filed"]):
            words = f"The board {verb} this year's figures for {heading.lower()} at its meeting."
            canvas.drawString(40, 320 - 60 * row, words)

    return draw


@pytest.mark.large
def test_granite_docling_reads_a_page_and_a_pdf_and_its_revision():
    page = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(page).text((40, 60), "Quarterly report", "black", ImageFont.load_default(36))
    parts, options = [page, "Convert this page to docling."], {"do_image_splitting": False}
    model = "ibm-granite/granite-docling-258M"
    more = {"mm_processor_kwargs": options, "skip_special_tokens": False}
    headings = ["Spring sales", "Summer costs", "Autumn plans"]
    with Serve(model, resizer="pillow", max_model_len=2048) as stack:
        reply = ask(stack.wait_ready(), parts, max_tokens=24, **more)

        def read(headings, pages):
            part = file_part(pdf(*map(memo, headings), size=(420, 420)), pages=pages)
            extra = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}  # five tiles a page
            answer = stack.chat(user(part, parts[1]), max_tokens=24, extra=extra).choices[0]
            return answer.message.content

        with stack.growth("chiasm_encoded_units_total") as encoded:
            read(headings, "1-3")
            first = encoded()
            assert 10 < first <= 15  # equal tiles are encoded once
            revised = [headings[0], "Winter stock", headings[2]]
            read(revised, "1-3")
            second = encoded()
            assert 0 < second - first <= 5
            for number, heading in enumerate(revised, 1):  # it was trained on single pages
                assert heading in read(revised, str(number))
            assert encoded() == second
    text = reply.choices[0].message.content
    assert text.startswith("<doctag>")
    assert "Quarterly report" in text
    assert_matches(reply, Idefics3Reference(model), parts, **options)
