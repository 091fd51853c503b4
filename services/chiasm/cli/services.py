"""The commands that run services. Each imports its service only when it runs."""

from chiasm.cli.settings import DecoderCommandSettings
from chiasm.encoder.settings import EncoderSettings
from chiasm.gateway.settings import GatewaySettings
from chiasm.preprocessor.settings import PreprocessorSettings
from chiasm.runtime.host.cores import use_threads
from chiasm.runtime.host.imports import large_import
from chiasm.runtime.host.installation import require_engine, require_torch
from chiasm.runtime.host.nvidia import require_driver
from chiasm.runtime.process import run_service
from chiasm.tools.launcher.gpus import usable_gpus
from chiasm.tools.launcher.settings import ServeSettings


def serve(settings: ServeSettings, others: list[str]) -> None:
    """Run every service on this machine."""
    from chiasm.cli.models import models_to_serve
    from chiasm.tools.launcher.main import serve

    models = models_to_serve(settings, others)
    for listed in models:
        require_engine(listed.settings.allow_untested_vllm)
        usable_gpus(listed.settings)  # a GPU's fault is named before any download
    serve(models)


def gateway(settings: GatewaySettings) -> None:
    """Run the OpenAI-compatible HTTP gateway."""
    from chiasm.gateway.main import run

    run_service("gateway", settings, run)


def preprocessor(settings: PreprocessorSettings) -> None:
    """Run a preprocessor, which fetches media and cuts it into units."""
    from chiasm.preprocessor.main import run

    run_service("preprocessor", settings, run)


def encoder(settings: EncoderSettings) -> None:
    """Run a vision encoder."""
    require_torch()
    use_threads(settings.encoder_threads)
    if settings.encoder_device != "cpu":
        require_driver()
    with large_import():
        from chiasm.encoder.main import run

    run_service("encoder", settings, run)


def decoder(settings: DecoderCommandSettings) -> None:
    """Run the language model on vLLM."""
    from chiasm.decoder.engine.device import can_fork_engine
    from chiasm.decoder.engine.environment import prepare_environment
    from chiasm.decoder.engine.imports import run_first_in_children

    require_engine(settings.allow_untested_vllm)
    prepare_environment(settings)
    if settings.with_encoder:  # which computes in this process
        use_threads(settings.encoder_threads)
    run_first_in_children()
    with large_import():
        from chiasm.decoder.engine.standby import fork_standby
    if can_fork_engine(settings.decoder_device):
        fork_standby()
    with large_import():
        from chiasm.decoder.main import run

    if settings.with_encoder:
        from chiasm.cli import shared_gpu

        run_service(settings.peer_role, settings, shared_gpu.run)
    else:
        run_service(settings.peer_role, settings, run)
