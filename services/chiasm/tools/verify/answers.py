"""A deployment's answers, against those of the whole model in transformers."""

import torch
import transformers
from PIL.Image import Image

from chiasm.encoder.settings import EncoderOptions
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.vllm_folder import runs_own_code
from chiasm.tools.verify import drawings
from chiasm.tools.verify.against import RESIZING_TOLERANCE
from chiasm.tools.verify.client import ALTERNATIVES, Server, user
from chiasm.tools.verify.deployment import QUESTION, tolerance_of
from chiasm.tools.verify.reference_model import ReferenceModel
from chiasm.tools.verify.report import Report


def check_answers(
    report: Report, server: Server, options: EncoderOptions, tolerance: float | None
) -> None:
    """transformers scores the deployment's own answer, in float32 on this machine's CPU."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checkpoint = Checkpoint(options.model, options.revision)
    checkpoint.fetch(checkpoint.shards)
    if trusted := runs_own_code(checkpoint, options):
        checkpoint.fetch_code()
    theirs = ReferenceModel(
        checkpoint.folder, takes_media=checkpoint.has_media_settings, trusted=trusted
    )
    theirs.load(torch.float32)

    questions: dict[str, list[str | Image]] = {"text": ["Name three rivers of Europe."]}
    if "image" in server.takes:
        questions["an image"] = [drawings.shapes((640, 160), 1), QUESTION]
    for kind, parts in questions.items():
        with report.attempt(f"transformers: {kind}"):
            answer = server.ask([user(*parts)], return_token_ids=True)
            prompt, expected = theirs.score(parts, answer.body["choices"][0]["token_ids"])
            sent = answer.body["prompt_token_ids"]
            detail = f"{len(sent)} prompt tokens here, and {len(prompt)} there"
            report.expect(f"transformers: {kind}, prompt", sent == prompt, detail)
            ours = torch.tensor([[t["logprob"] for t in s["top_logprobs"]] for s in answer.steps])
            apart = float((ours - expected.topk(ALTERNATIVES).values).abs().mean())
            usual = max(tolerance_of(server), RESIZING_TOLERANCE if len(parts) > 1 else 0)
            report.within(
                f"transformers: {kind}", "log-probabilities differ by", apart, tolerance or usual
            )
