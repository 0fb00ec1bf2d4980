"""Where a conversion keeps its work, and when that is removed."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from data_tools.common.errors import Failure, InputError
from data_tools.common.storage import Store
from data_tools.common.work import WORK_FOLDER, Work
from data_tools.output.manifest import UNFINISHED

log = logging.getLogger(__name__)

_WORTH_KEEPING_SECONDS = 60


@contextmanager
def work_folder(out: Store) -> Iterator[Work]:
    """The work is kept below `out`, for a later run to resume. After a quick refusal, `out` is as it was before."""
    folder, started = out.absolute().patient() / WORK_FOLDER, time.monotonic()
    is_resumed = bool((out / WORK_FOLDER).files())
    absent = [] if out.is_remote else list(takewhile(_is_absent, [out.path.absolute(), *out.path.absolute().parents]))
    out.check_writable()
    if is_resumed:
        log.info(f"Continuing from what an earlier run has read and decided. To decide anew, remove {folder}.")
    try:
        yield Work(folder)
    except InputError:
        if is_resumed or time.monotonic() - started > _WORTH_KEEPING_SECONDS or (out / UNFINISHED).version():
            log.info(f"What has been read and decided stays in {folder}, for the next run.")
        else:
            with suppress(OSError, Failure):
                folder.remove_folder()
                for path in absent:
                    path.rmdir()
        raise
    except OSError as error:
        raise Failure(
            f"Cannot write the shards for {out}: {error}. Fix that, and run the same command to resume."
        ) from None


def _is_absent(path: Path) -> bool:
    return not path.exists()
