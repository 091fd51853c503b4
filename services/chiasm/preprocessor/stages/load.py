"""The first stage: reads and hashes every file."""

import asyncio
import json
from dataclasses import asdict, replace
from itertools import accumulate, pairwise

from chiasm.cache.keys import source_key
from chiasm.models.media import MediaRules
from chiasm.preprocessor.formats import text_files
from chiasm.preprocessor.stages.call import Call, Source, errors_at
from chiasm.preprocessor.workers.jobs import DecodeOptions
from chiasm.runtime.budget import Lease
from chiasm.runtime.concurrency import gather, in_thread_if_large
from chiasm.runtime.errors import MediaChanged
from chiasm.wire.types import Layout
from chiasm.wire.v1 import preprocessor_pb2 as pb

MAX_FETCHES_PER_REQUEST = 8


async def load(call: Call, urls: memoryview, lease: Lease) -> list[Source]:
    """Each item's source. Items that show one file under the same options share theirs."""
    items, request_options = call.start.items, json.loads(call.start.options_json or "{}")
    media = call.shared.family.media
    usual_rules = media.with_options(request_options)
    bounds = pairwise(accumulate((item.url_bytes for item in items), initial=0))
    fetch_slots = asyncio.Semaphore(MAX_FETCHES_PER_REQUEST)
    by_key: dict[bytes, Source] = {}

    async def load_one(item: pb.MediaItem, url: memoryview) -> Source:
        async with fetch_slots:
            with errors_at(item.param):
                own = json.loads(item.options_json or "{}")
                rules = media.with_options(request_options | own) if own else usual_rules
                source = await _read(call, item, _decode_options(call, item, rules), url, lease)
        source = by_key.setdefault(source.key, source)
        source.keys_only |= item.answered and not call.asked_for
        return source

    with call.timing("fetch"):
        sources = await gather(
            load_one(item, urls[begin:end])
            for item, (begin, end) in zip(items, bounds, strict=True)
        )
    text_files.check_size(sum(len(source.file) for source in sources if source.is_text))
    return sources


async def _read(
    call: Call, item: pb.MediaItem, options: DecodeOptions, url: memoryview, lease: Lease
) -> Source:
    limits, start = call.shared.options, call.start
    max_bytes = {"video": limits.max_video_bytes, "audio": limits.max_audio_bytes}.get(
        options.kind, limits.max_image_bytes
    )
    file = await call.shared.fetcher.read(url, max_bytes, lease)
    how = json.dumps(asdict(options), default=repr)  # even its limits may change a page's size
    key = await in_thread_if_large(
        len(file), source_key, start.fingerprint, start.cache_salt, how, file
    )
    if item.expected_source_key and key != item.expected_source_key:
        raise MediaChanged(f"{item.param}: The URL's content changed during the request.")
    source = Source(key, item.param, replace(options, source_key=key), file)
    if options.kind == "document" and file and text_files.is_text(file):
        source.is_text = True
        source.layout = Layout(("",), (), file_text=text_files.read_text(file, item.pages))
    return source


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
    return DecodeOptions(
        "document" if item.kind == pb.MEDIA_KIND_DOCUMENT else "image",
        rules,
        limits.max_image_pixels,
        limits.max_pages,
        item.pages,
        call.start.page_break,
    )
