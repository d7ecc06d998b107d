"""The process's entry point. Most of a short command's time is imports, so it prepares for them."""

import gc
import io
import os
import signal
import sys
from functools import partial


def start() -> None:
    # No command multiplies matrices, and NumPy would start a spinning thread on each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    from anyshard._cli.main import main

    gc.freeze()  # What the imports made is never garbage, and need not be scanned at exit.
    gc.set_threshold(100_000)  # Planning makes many small objects, and no cycles.
    gc.enable()
    for stream in (sys.stdout, sys.stderr):  # A name need not fit the terminal's encoding.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    ended: list[int] = []
    # An upload can keep a handler waiting for minutes, so with a bucket SIGTERM ends it at once.
    is_local = not any("://" in argument for argument in sys.argv)
    if is_local and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, partial(_clear_up_first, ended))
    try:
        main()
    finally:
        for number in ended:
            signal.raise_signal(number)


def _clear_up_first(ended: list[int], number: int, _frame: object) -> None:
    """Stop as for Ctrl-C, and then die of the signal, as a scheduler expects."""
    signal.signal(number, signal.SIG_DFL)
    ended.append(number)
    raise KeyboardInterrupt
