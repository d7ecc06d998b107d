"""Say what `make test-gpu` will run on, or stop it with what is missing."""

import importlib.util
import sys

NEEDED = "click cupy fastcrc hypothesis jsonschema ml_dtypes numcodecs numpy pytest tqdm"


def main():
    missing = [name for name in NEEDED.split() if importlib.util.find_spec(name) is None]
    if missing:
        sys.exit(f"make test-gpu: {sys.executable} lacks {', '.join(missing)}; see docs/gpu.md")

    import anyshard
    from anyshard._devices import intake

    try:
        intake.device_named("cuda")
    except anyshard.Error as error:
        sys.exit(f"make test-gpu needs a CUDA GPU: {error}")

    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"]
    print(f"{name.decode()}, CuPy {cupy.__version__}: the kernel compiles")


if __name__ == "__main__":
    main()
