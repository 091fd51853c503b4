"""The first stage: reads and hashes every file."""

import asyncio
import json
from collections.abc import Hashable, Mapping
from dataclasses import asdict, replace
from itertools import accumulate, pairwise

from blake3 import blake3

from chiasm.cache.keys import source_key
from chiasm.models.media import MediaRules
from chiasm.preprocessor.fetch.fetcher import check_size
from chiasm.preprocessor.formats import text_files
from chiasm.preprocessor.stages.call import Call, Source, errors_at
from chiasm.preprocessor.stages.encode import Stream
from chiasm.preprocessor.stages.plan import recall
from chiasm.preprocessor.workers.jobs import DecodeOptions
from chiasm.runtime.budget import Lease
from chiasm.runtime.concurrency import gather, in_thread_if_large
from chiasm.runtime.errors import MediaChanged, RequestError
from chiasm.wire.types import Layout
from chiasm.wire.v1 import preprocessor_pb2 as pb

MAX_FETCHES_PER_REQUEST = 8


async def load(call: Call, urls: memoryview, stream: Stream, lease: Lease) -> list[Source]:
    """Each item's source. Items that show one file under the same options share theirs."""
    items, request_options = call.start.items, json.loads(call.start.options_json or "{}")
    media = call.shared.family.media
    media.with_options(request_options)  # a fault in these is the request's, and not an item's
    bounds = pairwise(accumulate((item.url_bytes for item in items), initial=0))
    fetch_slots = asyncio.Semaphore(MAX_FETCHES_PER_REQUEST)
    by_key: dict[bytes, Source] = {}
    options_by_kind: dict[Hashable, tuple[DecodeOptions, str]] = {}

    def options_of(item: pb.MediaItem) -> tuple[DecodeOptions, str]:
        """How to read it, and the same as text for its key. Most items of a request are alike."""
        kind = (item.kind, item.low_detail, item.pages, item.options_json)
        if kind not in options_by_kind:
            rules = media.with_options(request_options | json.loads(item.options_json or "{}"))
            options = _decode_options(call, item, rules)
            # Even its limits may change a page's size, so the key covers them too.
            options_by_kind[kind] = options, json.dumps(asdict(options), default=repr)
        return options_by_kind[kind]

    async def load_one(item: pb.MediaItem, url: memoryview) -> Source:
        async with fetch_slots:
            with errors_at(item.param):
                source = await _read(call, item, *options_of(item), url, lease)
        source = by_key.setdefault(source.key, source)
        source.keys_only |= item.answered and not call.asked_for
        return source

    with call.timing("fetch"):
        sources = await gather(
            load_one(item, urls[begin:end])
            for item, (begin, end) in zip(items, bounds, strict=True)
        )
        if named := {s: item for s, item in zip(sources, items, strict=True) if item.file_hash}:
            await _ask_for_files(call, named, stream, lease)
    for source in by_key.values():
        if source.options.kind == "document" and source.file and text_files.is_text(source.file):
            with errors_at(source.param):
                text = text_files.read_text(source.file, source.options.pages)
            source.is_text, source.layout = True, Layout(("",), (), file_text=text)
    text_files.check_size(sum(len(source.file) for source in sources if source.is_text))
    return sources


async def _read(
    call: Call, item: pb.MediaItem, options: DecodeOptions, how: str, url: memoryview, lease: Lease
) -> Source:
    """The source of a file that is named by its hash has no bytes yet."""
    limits, start = call.shared.options, call.start
    max_bytes = {"video": limits.max_video_bytes, "audio": limits.max_audio_bytes}.get(
        options.kind, limits.max_image_bytes
    )
    check_size(item.file_bytes, max_bytes)
    file = b"" if item.file_hash else await call.shared.fetcher.read(url, max_bytes, lease)
    key = source_key(start.fingerprint, start.cache_salt, how, item.file_hash or await _hash(file))
    if item.expected_source_key and key != item.expected_source_key:
        raise MediaChanged(f"{item.param}: The URL's content changed during the request.")
    return Source(key, item.param, replace(options, source_key=key), file)


async def _ask_for_files(
    call: Call, items: Mapping[Source, pb.MediaItem], stream: Stream, lease: Lease
) -> None:
    """Has the caller send the files that must be opened: those that the cache lacks."""
    await recall(call, items)
    unknown = {source: item for source, item in items.items() if not source.cached}
    sizes = {item.file_hash: item.file_bytes for item in unknown.values()}
    if not sizes:
        return
    lease.grow(sum(sizes.values()))
    await stream.write(pb.PrepareResponse(files_wanted=pb.FilesWanted(file_hashes=sizes)))
    files = {}
    for file_hash, size in sizes.items():
        files[file_hash] = bytes(await stream.read_bytes("file_chunk", size))
        if await _hash(files[file_hash]) != file_hash:
            raise RequestError("A stored file is damaged. Upload it again.")
    for source, item in unknown.items():
        source.file = files[item.file_hash]


async def _hash(file: bytes) -> bytes:
    return await in_thread_if_large(len(file), lambda: blake3(file).digest())


def _decode_options(call: Call, item: pb.MediaItem, rules: MediaRules) -> DecodeOptions:
    limits = call.shared.options
    if item.low_detail:
        rules = rules.cheapest()
    if call.start.fast_resize:
        rules = replace(rules, resizer="fast")
    if item.kind == pb.MEDIA_KIND_AUDIO:
        max_samples = limits.max_audio_seconds * rules.sample_rate
        return DecodeOptions("audio", rules, 0, max_samples=max_samples)
    if item.kind == pb.MEDIA_KIND_VIDEO:
        return DecodeOptions("video", rules, limits.max_video_pixels, limits.max_video_frames)
    is_document = item.kind == pb.MEDIA_KIND_DOCUMENT
    return DecodeOptions(
        "document" if is_document else "image",
        rules,
        limits.max_image_pixels,
        limits.max_pages,
        item.pages,
        (is_document and call.start.numbered_page_break) or call.start.page_break,
    )
