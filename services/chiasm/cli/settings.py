from pydantic import Field

from chiasm.decoder.settings import DecoderSettings
from chiasm.encoder.settings import EncoderOptions
from chiasm.runtime.settings import Port


class DecoderCommandSettings(EncoderOptions, DecoderSettings):
    """The encoder's options count only with --with-encoder."""

    with_encoder: bool = Field(
        False, description="With this on, the decoder also runs an encoder, on its first GPU."
    )
    encoder_port: Port = Field(
        8002, description="The encoder of --with-encoder listens for gRPC on this port."
    )
