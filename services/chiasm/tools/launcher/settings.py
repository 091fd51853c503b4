from typing import Literal

from pydantic import ByteSize, Field

from chiasm.decoder.settings import DecoderOptions
from chiasm.encoder.settings import EncoderOptions
from chiasm.gateway.settings import GatewayOptions
from chiasm.preprocessor.settings import PreprocessorOptions
from chiasm.runtime.settings import GIB, Bytes


class ServeSettings(DecoderOptions, EncoderOptions, PreprocessorOptions, GatewayOptions):
    """Takes every service's options and hands each service its own."""

    preprocessors: int = Field(1, gt=0, description="Number of preprocessors.")
    encoders: int = Field(1, gt=0, description="Number of encoders.")
    decoders: int = Field(1, gt=0, description="Number of decoders.")
    prefillers: int = Field(
        0,
        ge=0,
        description="Number of prefillers: engines that only read long prompts, each as large as "
        "a decoder.",
    )
    redis_maxmemory: Bytes = Field(
        ByteSize(GIB), description="Size of the private Redis that is started without --redis-url."
    )
    log_format: Literal["json", "text"] = Field("text", description="Format of log lines.")

    @property
    def num_engines(self) -> int:
        return self.decoders + self.prefillers

    @property
    def num_workers(self) -> int:
        return self.num_engines * self.workers_per_decoder

    @property
    def workers_per_decoder(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size
