"""Get a machine ready for `make test-gpu`, or stop it with what is missing.

Packages that the machine lacks come from the wheels of `make gpu-wheels`, and go into a folder of
their own. Its environment is not changed.
"""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[4]


def add_what_is_lacking(requirements, wheels, site):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index"]
    planning = ["--dry-run", "--report", "-", "--find-links", wheels, "--requirement", requirements]
    plan = subprocess.run([*install, *planning], capture_output=True, text=True)
    if plan.returncode:
        sys.exit(f"{plan.stderr}{sys.executable} lacks packages; run `make gpu-wheels` first")
    if files := [each["download_info"]["url"] for each in json.loads(plan.stdout)["install"]]:
        subprocess.run([*install, "--no-deps", "--upgrade", "--target", site, *files], check=True)


def main():
    if len(sys.argv) > 1:
        wheels, site = sys.argv[1:]
        if Path(wheels).is_dir():
            add_what_is_lacking(REPOSITORY / "requirements-gpu.txt", wheels, site)
            sys.path_importer_cache.clear()
    needed = "click cupy fastcrc hypothesis jsonschema ml_dtypes numcodecs pytest torch tqdm xdist"
    if missing := [name for name in needed.split() if importlib.util.find_spec(name) is None]:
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
