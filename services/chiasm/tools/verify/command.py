"""`chiasm verify`: runs the checks that its arguments ask for, and reports them."""

import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from chiasm import __version__
from chiasm.encoder.settings import EncoderOptions
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.registry import is_tuned
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.installation import require_torch
from chiasm.tools.options import (
    ApiKey,
    EncoderImpl,
    Revision,
    ServedName,
    TrustRemoteCode,
    encoder_options,
)
from chiasm.tools.verify.against import check_against
from chiasm.tools.verify.client import Server
from chiasm.tools.verify.deployment import Deployment
from chiasm.tools.verify.pooling import check_pooling
from chiasm.tools.verify.report import Failure, Report

TRANSFORMERS = "transformers"  # as the value of --against


def verify(
    model: Annotated[
        str | None, Argument(help="Model whose vision tower is checked on this machine.")
    ] = None,
    url: Annotated[str | None, Option(help="URL of a running gateway to check.")] = None,
    against: Annotated[
        str | None,
        Option(
            help="URL of an OpenAI-compatible server to compare the gateway with. The word "
            "transformers compares it with the whole MODEL, run on this machine's CPU."
        ),
    ] = None,
    sight: Annotated[
        bool,
        Option(
            envvar="CHIASM_SIGHT",
            help="Require the model to read two drawn signs, or a reranker to find an answer. "
            "Turn it off for random weights.",
        ),
    ] = True,
    json_file: Annotated[
        Path | None, Option("--json", help="File for the results, as for a bug report.")
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(min=1e-9, help="Largest mean difference of log-probabilities. Defaults by dtype."),
    ] = None,
    api_key: ApiKey = "",
    served_model_name: ServedName = "",
    against_api_key: Annotated[
        str, Option(envvar="CHIASM_AGAINST_API_KEY", help="API key for --against.")
    ] = "",
    revision: Revision = None,
    dtype: Annotated[
        str | None, Option(help="Type of the vision tower: auto, float32, bfloat16 or float16.")
    ] = None,
    encoder_device: Annotated[
        str | None, Option(help="Torch device of the vision tower, such as cpu, cuda or cuda:1.")
    ] = None,
    attention_kernel: Annotated[
        str | None,
        Option(
            help="The only attention kernel to try: flash-attn-4, flash-attn-3, flash-attn-2, "
            "flash-attn, triton, torch-varlen, cudnn or sdpa. auto tries all."
        ),
    ] = None,
    encoder_impl: EncoderImpl = None,
    trust_remote_code: TrustRemoteCode = None,
) -> None:
    """Check that a machine, or a deployment, gives right answers."""
    # With neither a model nor a URL, those of a pod's variables are taken.
    url = url or (None if model and not against else os.environ.get("CHIASM_URL"))
    model = model or (None if url else os.environ.get("CHIASM_MODEL"))
    flags = {
        "revision": revision,
        "dtype": dtype,
        "encoder_device": encoder_device,
        "attention_kernel": attention_kernel,
        "encoder_impl": encoder_impl,
        "trust_remote_code": trust_remote_code,
    }
    tower_flags = {name: value for name, value in flags.items() if value is not None}
    if against and not url:
        raise StartupError("--against needs --url, the deployment to compare with it")
    if against == TRANSFORMERS and not model:
        raise StartupError("--against transformers needs a MODEL")
    if not (model or url):
        raise StartupError("give a MODEL to check this machine, or --url to check a deployment")
    if tower_flags and not model:
        raise StartupError(f"--{next(iter(tower_flags)).replace('_', '-')} needs a MODEL")
    if not url and (tolerance or not sight or served_model_name):
        raise StartupError("--served-model-name, --tolerance and --no-sight need --url")
    if json_file and not os.access(json_file if json_file.exists() else json_file.parent, os.W_OK):
        raise StartupError(f"cannot write {json_file}")

    report = Report()
    if model:
        options = encoder_options(model, **tower_flags)
        _check_machine(report, options)
    if url:
        with report.attempt("server"):
            server = Server(url, api_key, served_model_name or model or "")
            if served_model_name not in ("", server.card["id"]):
                raise Failure(f"{url} does not serve {served_model_name}")
            served = f"{server.card['id']} in {server.card.get('dtype') or 'an unknown dtype'}"
            report.add("server", "info", served)
            if server.card.get("task") in (None, "generate"):
                Deployment(report, server, tolerance).check(sight=sight)
            elif against:
                raise Failure("--against compares answers, and this model does not generate")
            else:
                check_pooling(report, server, tolerance, sense=sight)
            if against == TRANSFORMERS:
                with report.attempt("transformers"):
                    from chiasm.tools.verify.answers import check_answers

                    check_answers(report, server, options, tolerance)
            elif against:
                with report.attempt("against"):
                    other = Server(against, against_api_key, server.card["id"])
                    report.add("against", "info", str(other.card["id"]))
                    check_against(report, server, other, tolerance)
    if json_file:
        try:
            report.save(json_file, chiasm=__version__, model=model, url=url, against=against)
        except OSError as error:
            raise StartupError(f"cannot write {json_file}: {error.strerror}") from None
    if report.failed:
        raise StartupError(f"these checks failed: {'; '.join(report.failed)}")
    print("No check failed.")


def _check_machine(report: Report, options: EncoderOptions) -> None:
    require_torch()
    logging.getLogger("chiasm").addHandler(logging.NullHandler())  # the table says it all
    with report.attempt("model"):
        from chiasm.tools.verify.checkpoint import check_checkpoint
        from chiasm.tools.verify.generic import check_generic

        checkpoint = Checkpoint(options.model, options.revision)
        check = check_checkpoint if is_tuned(checkpoint, options.encoder_impl) else check_generic
        check(report, checkpoint, options)
