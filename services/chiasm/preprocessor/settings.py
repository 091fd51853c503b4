from pydantic import ByteSize, Field

from chiasm.runtime.settings import (
    GIB,
    MIB,
    PEER_FORMS,
    Bytes,
    CacheSettings,
    CommaList,
    Port,
    WeightlessSettings,
)


class PreprocessorOptions(CacheSettings):
    decode_workers: int | None = Field(
        None,
        gt=0,
        description="A preprocessor decodes media in this many worker processes. The default is "
        "one for each core, up to 8.",
    )
    decode_timeout: float = Field(
        120,
        gt=0,
        description="A worker gets this many seconds to decode one image, 4 pages or 16 frames.",
    )
    max_image_bytes: Bytes = Field(
        ByteSize(50 * MIB), description="An image or PDF file may be at most this large."
    )
    max_image_pixels: int = Field(
        100_000_000,
        gt=0,
        description="An image may have at most this many pixels, before any resizing.",
    )
    max_pages: int = Field(
        100, gt=0, description="A request may take at most this many pages from one PDF or TIFF."
    )
    max_video_bytes: Bytes = Field(
        ByteSize(90 * MIB), description="A video file may be at most this large."
    )
    max_video_pixels: int = Field(
        4096 * 2304, gt=0, description="A video's frame may have at most this many pixels."
    )
    max_video_frames: int = Field(
        256, gt=0, description="A request may take at most this many frames from one video."
    )
    fetch_timeout: float = Field(
        15, gt=0, description="Fetching one URL may take this many seconds, redirects included."
    )
    max_redirects: int = Field(
        3, ge=0, description="A preprocessor follows at most this many redirects for one URL."
    )
    allowed_private_hosts: CommaList = Field(
        [],
        description="Media may be fetched from these host names, addresses or CIDR ranges, "
        "although they are not public.",
    )
    allowed_media_domains: CommaList = Field(
        [],
        description="Media is fetched only from these hosts. By default, any public host is "
        "allowed.",
    )
    max_media_requests: int = Field(
        256,
        gt=0,
        description="A preprocessor works on this many requests at once, and refuses more.",
    )
    max_media_bytes: Bytes = Field(
        ByteSize(GIB),
        description="A preprocessor holds this many bytes of URLs and files, and refuses more.",
    )
    max_backlog_tokens: int = Field(
        262_144,
        gt=0,
        description="A preprocessor lets this many media tokens wait for encoding, and refuses "
        "more. One request counts for at most a quarter of the limit.",
    )
    max_pixel_bytes: Bytes = Field(
        ByteSize(GIB),
        description="A preprocessor holds this many bytes of decoded pixels. Further files wait.",
    )


class PreprocessorSettings(PreprocessorOptions, WeightlessSettings):
    port: Port = Field(8001, description="The service listens for gRPC on this port.")
    metrics_port: Port = Field(9001, description="The service serves /metrics on this port.")
    encoder_peers: CommaList = Field(
        ["127.0.0.1:8002"],
        description=f"The preprocessor finds encoders at these addresses: {PEER_FORMS}",
    )
