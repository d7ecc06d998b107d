"""The process's entry point. Most of a short command's time is imports, so it prepares for them."""

import gc
import os


def start() -> None:
    # No command multiplies matrices, and NumPy would start a spinning thread on each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    from anyshard._cli.main import main

    gc.freeze()  # What the imports made is never garbage, and need not be scanned at exit.
    gc.set_threshold(100_000)  # Planning makes many small objects, and no cycles.
    gc.enable()
    main()
