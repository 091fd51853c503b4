"""A decode worker's program. It runs jobs, and says whose fault a failure is."""

import sys
import traceback
import warnings

from chiasm.preprocessor.workers.jobs import DecodeJob, ProbeJob
from chiasm.runtime.errors import InvalidRequest, RequestError
from chiasm.runtime.host.allocator import trim_when_idle
from chiasm.runtime.host.cores import needing_cores
from chiasm.runtime.worker_loop import Results, serve_jobs


def _run(job: ProbeJob | DecodeJob, file: bytes) -> Results:
    kind = job.options.kind
    try:
        with needing_cores():
            yield from job(file)
    except RequestError:
        raise
    except MemoryError:
        raise InvalidRequest(f"The {kind} needs too much memory.", code=f"invalid_{kind}") from None
    except Exception as error:  # decoders raise nearly anything for a damaged file
        if _is_our_fault(error):
            sys.excepthook(*sys.exc_info())
            problem = f"The {kind} could not be read; see the preprocessor's log."
            raise RequestError(problem) from None
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())[:120]
        raise InvalidRequest(f"The {kind} is damaged: {reason}.", code=f"invalid_{kind}") from None


def _is_our_fault(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_our_code = frame.f_globals["__name__"].startswith("chiasm.")
    bugs = (AssertionError, AttributeError, NameError, TypeError)
    return isinstance(error, ImportError) or (in_our_code and isinstance(error, bugs))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Pillow's are about clients' files
    trim_when_idle()
    serve_jobs(_run)
