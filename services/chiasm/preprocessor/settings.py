from pydantic import ByteSize, Field

from chiasm.settings import GIB, MIB, PEER_FORMS, Bytes, CacheSettings, CommaList, Port


class PreprocessorOptions(CacheSettings):
    decode_workers: int | None = Field(
        None, gt=0, description="Processes that decode media. By default, one a core, up to 8."
    )
    decode_timeout: float = Field(120, gt=0, description="Seconds allowed for decoding one file.")
    max_image_bytes: Bytes = Field(ByteSize(50 * MIB), description="The largest image or PDF file.")
    max_image_pixels: int = Field(
        100_000_000, gt=0, description="The most pixels in an image, before any resizing."
    )
    max_pages: int = Field(100, gt=0, description="The most pages taken from one PDF or TIFF.")
    max_video_bytes: Bytes = Field(ByteSize(90 * MIB), description="The largest video file.")
    max_video_pixels: int = Field(4096 * 2304, gt=0, description="The most pixels in a frame.")
    max_video_frames: int = Field(256, gt=0, description="The most frames taken from one video.")
    fetch_timeout: float = Field(
        15, gt=0, description="Seconds allowed for fetching one URL, redirects included."
    )
    max_redirects: int = Field(3, ge=0, description="Redirects followed for one URL.")
    allowed_private_hosts: CommaList = Field(
        [], description="Host names, addresses or CIDR ranges to fetch from though not public."
    )
    allowed_media_domains: CommaList = Field(
        [], description="If given, the only hosts that media is fetched from."
    )
    max_media_requests: int = Field(
        256, gt=0, description="Requests that a preprocessor works on before it refuses more."
    )
    max_media_bytes: Bytes = Field(
        ByteSize(GIB),
        description="URLs and files that a preprocessor holds before it refuses more.",
    )
    max_backlog_tokens: int = Field(
        262_144,
        gt=0,
        description="Media tokens waiting to be encoded before a preprocessor refuses more. "
        "One request counts for a quarter of this at most.",
    )
    max_pixel_bytes: Bytes = Field(
        ByteSize(GIB), description="Units' pixels that a preprocessor holds; further files wait."
    )


class PreprocessorSettings(PreprocessorOptions):
    port: Port = Field(8001, description="The gRPC port.")
    metrics_port: Port = Field(9001, description="The port of /metrics.")
    encoder_peers: CommaList = Field(["127.0.0.1:8002"], description=f"The encoders: {PEER_FORMS}")
