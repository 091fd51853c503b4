"""Prompts with every kind of media, and how far a server's answers are from transformers'."""

import base64
import wave
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import torch

from chiasm.tools.verify.reference_model import Frames, ReferenceModel, Sound
from tests.support import parity
from tests.support.photos import file_of, noise

TOLERANCE = 1e-3  # on log-probabilities


def sound(seconds, seed=0, rate=16000):
    """Rising tones over noise, in values that 16 bits hold exactly."""
    random, count = np.random.default_rng(seed), int(seconds * rate)
    tones = np.sin(np.linspace(0, 60 + 20 * seed, count) ** 2) * np.linspace(0.1, 0.6, count)
    samples = np.round((tones + random.normal(0, 0.02, count)) * 2**15) / 2**15
    return Sound(samples.astype(np.float32), rate)


def wav(sound):
    with wave.open(file := BytesIO(), "wb") as writer:
        writer.setparams((1, 2, sound.rate, 0, "NONE", ""))
        writer.writeframes((sound.samples * 2**15).astype("<i2").tobytes())
    return file.getvalue()


def item(kind, seed, rate=16000):
    """Even and odd seeds give two sizes."""
    if kind == "audio":
        return sound(1.2 + seed % 2, seed, rate)
    size = [(300, 200), (130, 250)][seed % 2]
    if kind == "video":
        return Frames([noise((size[0] // 2, size[1] // 2), 10 * seed + n) for n in range(4)])
    return noise(size, seed)


def as_sent(part):
    if isinstance(part, Sound):
        data = base64.b64encode(wav(part)).decode()
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    if isinstance(part, Frames):
        frames = ",".join(base64.b64encode(file_of(image)).decode() for image in part.images)
        return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    return part


def prompts(kinds, rate=16000):
    found = {"text": ["Say something about the weather in Oslo, and whether it will last."]}
    for kind in kinds:
        found[kind] = [item(kind, 0, rate), "What is this, and what comes next?"]
    if kinds:
        first, second = (item(kinds[0], seed, rate) for seed in (0, 1))
        found["several"] = ["First ", first, " then\n", second, " and again ", first, " compare"]
    if len(kinds) > 1:
        found["mixed"] = [part for kind in kinds[::-1] for part in (item(kind, 1, rate), " and ")]
    return found


def ask(stack, parts, max_tokens=4, **extra):
    return parity.ask(stack, list(map(as_sent, parts)), max_tokens, **extra)


def ask_together(stack, prompts, **extra):
    """At once, so that the engine reads them in chunks and in one batch."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = pool.map(lambda parts: ask(stack, parts, **extra), prompts.values())
        return dict(zip(prompts, replies, strict=True))


def reference_of(folder, takes_media=True):
    reference = ReferenceModel(folder, takes_media=takes_media)
    reference.load(torch.float32)
    return reference


def scores_of(reply):
    steps = reply.choices[0].logprobs.content
    return torch.tensor([[token.logprob for token in step.top_logprobs] for step in steps])


def distance(reply, reference, parts, **options):
    """The largest difference of the likeliest log-probabilities. Infinite for another prompt."""
    prompt, expected = reference.score(parts, reply.choices[0].token_ids, **options)
    pairs = set(zip(prompt, reply.prompt_token_ids, strict=False))
    # One id may differ, as the placeholder of InternVL's video does. Rows replace it anyway.
    if len(prompt) != len(reply.prompt_token_ids) or sum(a != b for a, b in pairs) > 1:
        return float("inf")
    return float((scores_of(reply) - expected.topk(5).values).abs().max())


def assert_matches(reply, reference, parts, **options):
    assert distance(reply, reference, parts, **options) < TOLERANCE
