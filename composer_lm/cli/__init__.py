"""The `composer-lm` command: the process around one verb."""

import atexit
import logging
import os
import sys
import warnings
from typing import NoReturn

from composer_lm.cli.arguments import parse
from composer_lm.distributed.launcher import report_file
from composer_lm.distributed.signals import start_watchdog
from composer_lm.distributed.world import World
from composer_lm.lazy_packages import import_lazily
from data_tools import convert
from data_tools.common.console import exit_status, print_traceback, show_notes


def main(argv: list[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    show_notes(logging.ERROR if World.detect().local_rank else logging.INFO)
    status = 0

    def command() -> None:
        nonlocal status
        for path in getattr(args, "code_path", ()):
            from composer_lm.recipe.loading import import_code

            import_code(path)
        status = args.command(args) or 0

    return exit_status(command, report_file()) or status


def quieten_libraries() -> None:
    """Silence the libraries' warnings, before they are imported. PYTHONWARNINGS=default shows them."""
    if not sys.warnoptions:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        libraries = r"(composer|peft|streaming|torch|torchmetrics|transformers)(\.|$)|<string>"
        warnings.filterwarnings("ignore", module=libraries)


def run(argv: list[str] | None = None) -> NoReturn:
    """Run `main` as a whole process, which it then ends."""
    words = sys.argv[1:] if argv is None else argv
    if words[:1] == ["train"] and not parse(words).ranks:  # the launcher has its own handlers
        start_watchdog()
    elif words[:1] in (["convert"], ["tokenizer"]):
        convert.do_without_torch()
    quieten_libraries()
    import_lazily()
    try:
        status = main(argv)
    except Exception as error:
        print_traceback(error, report_file())
        status = 1
    # Tearing torch down can abort or hang on a process group whose other ranks are gone.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
