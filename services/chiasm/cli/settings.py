from pydantic import Field

from chiasm.decoder.settings import DecoderSettings
from chiasm.encoder.settings import EncoderOptions
from chiasm.runtime.settings import Port


class DecoderCommandSettings(EncoderOptions, DecoderSettings):
    """The encoder's options count only with --with-encoder."""

    with_encoder: bool = Field(
        False, description="Also run an encoder, on the decoder's first GPU."
    )
    encoder_port: Port = Field(8002, description="gRPC port of the encoder of --with-encoder.")
