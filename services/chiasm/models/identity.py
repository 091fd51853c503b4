"""Hashes that tell services whether they hold the same model, wherever each got it.

A fingerprint covers every byte of the tower and projector, the dtype, the configuration and the
preprocessing settings. For vLLM's towers it also covers the processor's options, the checkpoint's
code, and the versions of vLLM and transformers.
"""

import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from chiasm.models.checkpoint.files import FLOAT_DTYPES, Checkpoint, TensorHeader
from chiasm.models.family import Family, NativeFamily
from chiasm.models.generic.profile import GenericFamily
from chiasm.models.tensor_check import PACKED_WEIGHTS
from chiasm.runtime.digest import digest
from chiasm.runtime.errors import StartupError
from chiasm.wire.v1.peer_pb2 import DescribeResponse

SAMPLED_BYTES = 4096
READERS, BATCH = 16, 256  # a large MoE has 200,000 tensors, often on a network volume


def config_id(family: Family) -> str:
    """A hash of the model's settings."""
    if isinstance(family, GenericFamily):
        return family.profile.config_id
    assert isinstance(family, NativeFamily)
    vision = family.vision
    settings = [asdict(family.media), asdict(vision.config), vision.mean, vision.std]
    return digest(
        family.name, json.dumps([*settings, family.language.config], sort_keys=True)
    ).hex()


def checkpoint_id(checkpoint: Checkpoint, *, tuned: bool) -> str:
    """What a service without vLLM can tell of a model, before a peer has described it."""
    return digest(json.dumps([checkpoint.config, tuned], sort_keys=True)).hex()


def tokenizer_id(checkpoint: Checkpoint, family: Family) -> str:
    """A hash of what turns text into tokens, and tokens into an answer."""
    chat = family.chat
    added = checkpoint.json("tokenizer_config.json", optional=True).get("added_tokens_decoder")
    settings = json.dumps([added, chat.tool_parser, chat.reasoning_parser], sort_keys=True)
    return digest(checkpoint.read(chat.tokenizer_file), settings).hex()


def vision_headers(
    checkpoint: Checkpoint, family: NativeFamily
) -> dict[str, tuple[str, TensorHeader]]:
    """Each vision tensor's published name and header. Fetches only the shards that hold them."""
    vision = family.vision
    published = {vision.current_name(name): name for name in checkpoint.shard_of}
    for name in vision.tensors.keys() - published.keys():
        if any(f"{name.removesuffix('.weight')}.{form}" in published for form in PACKED_WEIGHTS):
            raise quantized_tower(checkpoint, name)
        raise StartupError(f"{checkpoint.name} lacks the tensor {name}")
    shards = {checkpoint.shard_of[published[name]] for name in vision.tensors}
    headers = checkpoint.headers(shards, fetch=True)
    found = {}
    for name, shape in vision.tensors.items():
        header = headers.get(published[name])
        if header and header.dtype not in FLOAT_DTYPES:  # a cast would leave its scales out
            raise quantized_tower(checkpoint, name)
        if header is None or header.shape != shape:
            raise StartupError(
                f"the tensor {name} of {checkpoint.name} is {header and list(header.shape)}, "
                f"but the configuration makes it {list(shape)}"
            )
        found[name] = (published[name], header)
    return found


def quantized_tower(checkpoint: Checkpoint, tensor: str) -> StartupError:
    return StartupError(
        f"the vision tower of {checkpoint.name} is quantised ({tensor}), which is not supported; "
        "use a checkpoint that quantises only the language model"
    )


def embedding_fingerprint(
    checkpoint: Checkpoint, family: Family, dtype: str, tower_tensors: Collection[str] = ()
) -> str:
    """A hash of all that decides an embedding, with every byte of the tower and projector. Only
    vLLM's class knows which those are, so a generic family needs their names."""
    if isinstance(family, NativeFamily):
        headers = {name: found[1] for name, found in vision_headers(checkpoint, family).items()}
    else:
        shards = {checkpoint.shard_of[name] for name in tower_tensors}
        in_shards = checkpoint.headers(shards, fetch=True)
        headers = {name: in_shards[name] for name in tower_tensors}
    tensors = [
        digest(name, header.dtype, checkpoint.tensor_bytes(header))
        for name, header in sorted(headers.items())
    ]
    return digest("fingerprint", digest(*tensors), dtype, config_id(family)).hex()


def weights_id(checkpoint: Checkpoint) -> str:
    """Tells fine-tunes apart by the start of every tensor, whichever layers they have changed.
    Hashing all of a language model would take minutes."""
    headers = sorted(checkpoint.headers(checkpoint.shards, fetch=True).items())

    def sample(batch: list[tuple[str, TensorHeader]]) -> bytes:
        return digest(
            *(digest(name, checkpoint.tensor_bytes(h, SAMPLED_BYTES)) for name, h in batch)
        )

    batches = [headers[first : first + BATCH] for first in range(0, len(headers), BATCH)]
    with ThreadPoolExecutor(READERS) as readers:
        return digest(*readers.map(sample, batches)).hex()


def origin(checkpoint: Checkpoint, family: Family) -> DescribeResponse:
    """The part of an encoder's or a decoder's description that says where its model came from."""
    return DescribeResponse(
        model=checkpoint.name,
        revision=checkpoint.revision or "",
        commit=checkpoint.commit or "",
        checkpoint_id=checkpoint_id(checkpoint, tuned=isinstance(family, NativeFamily)),
    )


def expected_weights(checkpoint: Checkpoint) -> DescribeResponse:
    """The part of a decoder's description by which a gateway knows that it holds this model."""
    if checkpoint.commit:  # without a revision, the branch may have moved since decoders started
        commit = checkpoint.commit if checkpoint.revision else ""
        return DescribeResponse(model=checkpoint.name, commit=commit)
    if all(map(checkpoint.has, checkpoint.shards)):
        return DescribeResponse(weights_id=weights_id(checkpoint))
    raise StartupError(
        f"{checkpoint.name} lacks its weights, so decoders with others would pass; give the "
        "gateway the decoders' own folder or hub id, and --model-from-peers if it cannot read that"
    )
