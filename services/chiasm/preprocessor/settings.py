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
        description="Worker processes that decode media. Defaults to one for each core, up to 8.",
    )
    decode_timeout: float = Field(
        120,
        gt=0,
        description="Seconds that a worker gets to decode one image, 4 pages or 16 frames.",
    )
    max_image_bytes: Bytes = Field(ByteSize(50 * MIB), description="Largest image or PDF file.")
    max_image_pixels: int = Field(
        100_000_000, gt=0, description="Most pixels in an image, before any resizing."
    )
    max_pages: int = Field(
        100, gt=0, description="Most pages that a request may take from one PDF or TIFF."
    )
    max_video_bytes: Bytes = Field(ByteSize(90 * MIB), description="Largest video file.")
    max_video_pixels: int = Field(4096 * 2304, gt=0, description="Most pixels in a video's frame.")
    max_video_frames: int = Field(
        256, gt=0, description="Most frames that a request may take from one video."
    )
    max_audio_bytes: Bytes = Field(ByteSize(50 * MIB), description="Largest sound file.")
    max_audio_seconds: int = Field(600, gt=0, description="Longest sound recording.")
    fetch_timeout: float = Field(
        15, gt=0, description="Seconds to fetch one URL, redirects included."
    )
    max_redirects: int = Field(3, ge=0, description="Most redirects to follow for one URL.")
    allowed_private_hosts: CommaList = Field(
        [],
        description="Host names, addresses or CIDR ranges that media may come from although they "
        "are not public.",
    )
    allowed_media_domains: CommaList = Field(
        [], description="The only hosts that media may come from. By default, any public host."
    )
    max_media_requests: int = Field(
        256,
        gt=0,
        description="Most requests that a preprocessor works on at once. It refuses more.",
    )
    max_media_bytes: Bytes = Field(
        ByteSize(GIB),
        description="Most bytes of URLs and files that a preprocessor holds. It refuses more.",
    )
    max_backlog_tokens: int = Field(
        262_144,
        gt=0,
        description="Most media tokens that a preprocessor lets wait for encoding. It refuses "
        "more. One request counts for at most a quarter.",
    )
    max_pixel_bytes: Bytes = Field(
        ByteSize(GIB),
        description="Most bytes of decoded pixels that a preprocessor holds. Further files wait.",
    )


class PreprocessorSettings(PreprocessorOptions, WeightlessSettings):
    port: Port = Field(8001, description="gRPC port.")
    metrics_port: Port = Field(9001, description="Port for /metrics.")
    encoder_peers: CommaList = Field(
        ["127.0.0.1:8002"], description=f"Addresses of encoders: {PEER_FORMS}"
    )
