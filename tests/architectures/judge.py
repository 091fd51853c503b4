"""One architecture's verdict: its tiny checkpoint, through every service, against references."""

import inspect
import os
import re
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import numpy as np
import openai
import torch
from PIL.Image import Image
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from chiasm.decoder.plugin.cpu import operators
from chiasm.models.split.weights import Layers
from chiasm.tools.verify.reference_model import Frames, ReferenceModel, Sound, metadata_of
from tests.architectures.forks import Failed, forked_stack, in_fork
from tests.support import any_model
from tests.support.any_model import TOLERANCE
from tests.support.architectures.recipes import RECIPES, Recipe
from tests.support.architectures.tiny import NoTinyModel, write_tiny
from tests.support.photos import user

MATCHED, ONLY_VLLM, REFUSED, NOT_TRIED, WRONG = (
    "matched",
    "matched only unsplit vLLM",
    "refused",
    "not tried",
    "WRONG",
)
ABSENT = "transformers lacks it"
# What it means if these cases are refused.
LIMITS = {"several": "one item in a prompt", "mixed": "one kind in a prompt"}
ENGINE = {"max_model_len": 16384, "kv_cache_memory_bytes": 2**28, "max_num_seqs": 8}
# Refusals that are due to the architecture or to the CPU, whatever the checkpoint.
OF_THE_KIND = re.compile("cross-attention|CPU operators|does not mark|weights of the language")


@dataclass(frozen=True)
class Verdict:
    result: str
    note: str = ""
    kinds: tuple = ()  # of media that were compared


def judge(name, folder, redis_url):
    """Call this in a process that has used neither torch's threads nor gRPC."""
    model, log = folder / "model", folder / "references.log"
    try:
        kinds = in_fork(lambda: write_tiny(name, model), log)
        rate = in_fork(lambda: _sample_rate(model), log) if "audio" in kinds else 0
    except Failed as error:
        if NoTinyModel.__name__ in str(error):
            return Verdict(NOT_TRIED, ABSENT)
        return Verdict(NOT_TRIED, f"no tiny model was built ({error})")

    engine = ENGINE | RECIPES.get(name, Recipe()).engine

    def unsplit(prompts):
        return in_fork(lambda: _by_unsplit_vllm(model, prompts, engine), log)

    prompts = any_model.prompts(kinds, rate)
    try:
        with forked_stack(model, folder, redis_url, **engine) as stack:
            runs, refusals = _answers(stack, prompts)
    except (Failed, openai.APIError) as error:
        try:
            if not OF_THE_KIND.search(str(error)):
                unsplit({case: prompts[case] for case in kinds})
        except Failed as also:
            return Verdict(NOT_TRIED, f"unsplit vLLM does not run the tiny model ({also})")
        return Verdict(REFUSED if isinstance(error, Failed) else WRONG, str(error))
    return _compare(
        model, log, {case: prompts[case] for case in runs[0]}, runs, refusals, rate, unsplit
    )


def _takes_text(reference):
    """BLIP-2 in transformers generates only from an image."""
    pixels = inspect.signature(reference.model.generate).parameters.get("pixel_values")
    return pixels is None or pixels.default is not pixels.empty


def _sample_rate(model):
    processor = ReferenceModel(model, takes_media=True).processor
    parts = (getattr(processor, name) for name in processor.get_attributes())
    return next(part.sampling_rate for part in parts if hasattr(part, "sampling_rate"))


def _answers(stack, prompts):
    """Together, and then again from the prefix cache. Also returns what was refused with a 400."""
    refusals = {}
    for case, parts in prompts.items():
        content = user(*map(any_model.as_sent, parts))
        reply = stack.http.post("/tokenize", json={"messages": [content]}, timeout=120)
        if reply.status_code == 400:
            refusals[case] = reply.json()["error"]["message"].split(": ", 1)[-1]
    if "image" in prompts.keys() - refusals:
        stack.chat(user(*prompts["image"], detail="low"), max_tokens=1)  # it must not fail
    taken = {case: parts for case, parts in prompts.items() if case not in refusals}
    if refusals.keys() - LIMITS:  # which says why a mix is refused
        refusals.pop("mixed", None)
    return [any_model.ask_together(stack, taken) for _ in range(2)], refusals


def _compare(model, log, prompts, runs, refusals, rate, unsplit):
    kinds = tuple(case for case in prompts if case not in ("text", *LIMITS))
    notes = [LIMITS.get(case, f"{case} is refused") for case in refusals]
    if not kinds:
        return Verdict(REFUSED, next(iter(refusals.values())))
    first, again = runs
    for case in prompts:
        if (
            any_model.scores_of(first[case]) - any_model.scores_of(again[case])
        ).abs().max() > TOLERANCE:
            return Verdict(WRONG, f"{case} differs when it is asked again")
    if not any(reply.usage.prompt_tokens_details.cached_tokens for reply in again.values()):
        notes.append("no prefix was cached")

    def by_transformers():
        reference = any_model.reference_of(model)
        for kind in kinds:
            other = [any_model.item(kind, 2, rate), *prompts[kind][1:]]
            if any_model.distance(first[kind], reference, other) < TOLERANCE:
                raise ValueError(f"the tiny model's answer hardly depends on its {kind}")
        distances = {}
        for case, parts in prompts.items():
            if case == "text" and not _takes_text(reference):
                continue
            # It may take less in one prompt than we do. Unsplit vLLM then judges that case.
            with suppress(ValueError) if case in LIMITS else nullcontext():
                print(case, first[case].prompt_token_ids, reference.inputs(parts)["input_ids"])
                distances[case] = any_model.distance(first[case], reference, parts)
        sys.stdout.flush()
        return distances

    result = ONLY_VLLM
    try:
        distances = in_fork(by_transformers, log)
        apart = {case: far for case, far in distances.items() if not far < TOLERANCE}
        untaken = {c: prompts[c] for c in LIMITS if c in prompts.keys() - distances}
        notes += [f"transformers takes {LIMITS[case]}" for case in untaken]
        if apart:
            how = {
                c: "another prompt" if far == float("inf") else f"by {far:.1g}"
                for c, far in apart.items()
            }
            notes.insert(
                0, "transformers differs for " + ", ".join(f"{c} ({h})" for c, h in how.items())
            )
        else:
            result, prompts = MATCHED, untaken
    except Failed as error:
        if "hardly depends" in str(error):
            return Verdict(NOT_TRIED, str(error).partition(": ")[2])
        notes.insert(0, f"transformers does not run the tiny model ({error})")

    try:
        answers = unsplit(prompts) if prompts else {}
    except Failed as error:
        return Verdict(WRONG, f"{notes[0]}, and unsplit vLLM does not run ({error})")
    for case, (prompt, scores) in answers.items():
        far = (any_model.scores_of(first[case]) - scores).abs().max()
        if prompt != first[case].prompt_token_ids or not far < TOLERANCE:
            return Verdict(WRONG, f"{notes[0]}, and unsplit vLLM for {case} (by {far:.1g})")
    return Verdict(result, "; ".join(notes), kinds)


def _as_published(self, config, model, read=DefaultModelLoader.get_all_weights):
    """Unsplit vLLM knows only the published names, and `save_pretrained` writes some others."""
    rename = Layers(model).as_published
    return ((rename(name), tensor) for name, tensor in read(self, config, model))


def _by_unsplit_vllm(model, prompts, arguments):
    """Each prompt's ids, and its answer's likeliest log-probabilities."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    operators._cpu_ops = type("Unused", (), {})  # packing empties weights that some towers read
    DefaultModelLoader.get_all_weights = _as_published
    options = {"dtype": "float32", "enforce_eager": True, "skip_mm_profiling": True}
    engine = LLM(
        str(model), **options, **arguments, block_size=32, distributed_executor_backend="uni"
    )
    writer, answers = ReferenceModel(model, takes_media=True), {}
    for case, parts in prompts.items():
        data = {}
        for part in parts:
            if isinstance(part, Image):
                data.setdefault("image", []).append(part)
            elif isinstance(part, Sound):
                data.setdefault("audio", []).append((part.samples, part.rate))
            elif isinstance(part, Frames):
                metadata = metadata_of(part) | {"do_sample_frames": False, "video_backend": "pyav"}
                data.setdefault("video", []).append((np.stack(part.images), metadata))
        text = writer.text(parts)
        tokens = writer.processor.tokenizer.encode(text, add_special_tokens=False)
        greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
        (output,) = engine.generate({"prompt_token_ids": tokens, "multi_modal_data": data}, greedy)
        steps = [
            sorted((t.logprob for t in s.values()), reverse=True)
            for s in output.outputs[0].logprobs
        ]
        answers[case] = list(output.prompt_token_ids), torch.tensor(steps)
    return answers
