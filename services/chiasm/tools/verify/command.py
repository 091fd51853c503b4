"""`chiasm verify`: runs the checks that its arguments ask for, and reports them."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from chiasm import __version__
from chiasm.encoder.settings import EncoderOptions
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host.installation import require_torch
from chiasm.tools.verify.against import check_against
from chiasm.tools.verify.client import Server
from chiasm.tools.verify.deployment import Deployment
from chiasm.tools.verify.report import Report


@dataclass(frozen=True)
class Remote:
    url: str | None
    api_key: str
    against: str | None
    against_api_key: str
    sight: bool
    tolerance: float | None


def verify(
    model: str | None, tower_flags: dict[str, object], remote: Remote, json_file: Path | None
) -> None:
    """With neither a model nor a URL, it takes those of a pod's variables."""
    url = remote.url or (None if model and not remote.against else os.environ.get("CHIASM_URL"))
    model = model or (None if url else os.environ.get("CHIASM_MODEL"))
    tower_flags = {name: value for name, value in tower_flags.items() if value is not None}
    if remote.against and not url:
        raise StartupError("--against needs --url, the deployment to compare with it")
    if not (model or url):
        raise StartupError("give a MODEL to check this machine, or --url to check a deployment")
    if tower_flags and not model:
        raise StartupError(f"--{next(iter(tower_flags)).replace('_', '-')} needs a MODEL")
    if not url and (remote.tolerance or not remote.sight):
        raise StartupError("--tolerance and --no-sight need --url")
    if json_file and not os.access(json_file if json_file.exists() else json_file.parent, os.W_OK):
        raise StartupError(f"cannot write {json_file}")

    report = Report()
    if model:
        _check_machine(report, model, tower_flags)
    if url:
        with report.attempt("server"):
            _check_deployment(report, url, remote)
    if json_file:
        try:
            report.save(json_file, chiasm=__version__, model=model, url=url, against=remote.against)
        except OSError as error:
            raise StartupError(f"cannot write {json_file}: {error.strerror}") from None
    if report.failed:
        raise StartupError(f"these checks failed: {'; '.join(report.failed)}")
    print("No check failed.")


def _check_machine(report: Report, model: str, flags: dict[str, object]) -> None:
    require_torch()
    try:
        options = EncoderOptions(model=model, **flags)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from None
    logging.getLogger("chiasm").addHandler(logging.NullHandler())  # the table says it all
    with report.attempt("model"):
        from chiasm.tools.verify.checkpoint import check_checkpoint

        check_checkpoint(report, options)


def _check_deployment(report: Report, url: str, remote: Remote) -> None:
    server = Server(url, remote.api_key.split(",")[0].strip())
    dtype = server.card.get("dtype") or "an unknown dtype"
    report.add("server", "info", f"{server.card['id']} in {dtype}")
    Deployment(report, server, remote.tolerance).check(sight=remote.sight)
    if remote.against:
        with report.attempt("against"):
            other = Server(remote.against, remote.against_api_key, server.card["id"])
            report.add("against", "info", str(other.card["id"]))
            check_against(report, server, other, remote.tolerance)
