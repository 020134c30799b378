"""Runs the `trtfleet` command. It is the one place where errors become exit statuses."""

from __future__ import annotations

import gc
import io
import os
import re
import shlex
import signal
import sys
from typing import Any

from agents.paths import naming_full_disk
from harness.cli.commands import app, build
from harness.cli.completion import drop_equals_from_bash_words
from harness.errors import ClusterError
from harness.remote import SERVE
from harness.run.os_errors import BAD_PATH, cause_of
from inventory.selector import SelectorError
from results.errors import InputError, MissingInputs, NothingToDo
from results.output import print_warnings, say

_WEBHOOK = re.compile(r"(--notify[= ])\S+")  # Its URL is a secret.


def invoke(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    print_warnings()
    if arguments == [SERVE]:
        from harness.remote.server import serve

        serve()
        return 0
    drop_equals_from_bash_words()
    try:
        with naming_full_disk():
            build(app)(arguments, prog_name="trtfleet")
    except SystemExit as ending:
        return int(ending.code or 0)
    except MissingInputs as error:
        return _fail(_with_command(error, arguments), 2)
    except (InputError, SelectorError) as error:
        return _fail(str(error), 2)
    except (NothingToDo, ClusterError) as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(cause_of(error), 2 if isinstance(error, BAD_PATH) else 1)
    return 0


def _with_command(error: MissingInputs, arguments: list[str]) -> str:
    """Add the user's command with the flags that it lacks, if it is one that takes them."""
    if not error.flags or arguments[0] not in ("run", "plan", "inspect", "export"):
        return str(error)
    added = (word for flag in error.flags for word in flag.split(" ", 1))
    command = _WEBHOOK.sub(r"\1URL", shlex.join(["trtfleet", *arguments, *added]))
    return f"{error}\nFill in the capitals, and run:\n  {command}"


def _fail(message: str, status: int) -> int:
    say(f"Error: {message}")
    return status


class _ErrorOutput(io.FileIO):
    """Standard error that drops what it cannot write, as when its pipe or terminal has closed."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def _outlive_the_terminal() -> None:
    """Keep a closed standard error from ending a run, and let a hang-up end it as Ctrl-C does."""
    # The next file that is opened would take a closed stream's number, and get its output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    encoding = sys.stderr.encoding if sys.stderr else None
    errors = _ErrorOutput(2, "w", closefd=False)
    sys.stderr = io.TextIOWrapper(errors, encoding, "backslashreplace", write_through=True)

    def hang_up(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Both the shell and the kernel send one.
        signal.raise_signal(signal.SIGINT)

    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` has it ignored.
        signal.signal(signal.SIGHUP, hang_up)


def main() -> None:
    """Run the command line of this process, and exit with its status."""
    # Idle BLAS threads spin, and this host's CPU may be the device that is being timed.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    _outlive_the_terminal()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a name's letters.
    status = invoke(sys.argv[1:])
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        # The head is gone, and Ray's threads that wait for it would crash an orderly exit.
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # On its way out, Python would spend 0.3 s collecting what pandas and Ray imported.
    sys.exit(status)
