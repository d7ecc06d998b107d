"""The command line: output, exit statuses, and input as people type it."""

import json
import os
import pty
import subprocess
import sys
import termios

import click
import numpy as np
import pytest

import anyshard
from anyshard._cli.main import main
from anyshard._options import parse_size
from support.helpers import REPOSITORY, arange, data_files, save_rows

W = arange(6, 4, dtype=np.float32)


@pytest.fixture
def saved(path):
    save_rows(path, {f"layers.{n}.w": W for n in range(12)}, 2, values={"step": 7})
    return path


def test_validate_and_verify(cli, saved):
    assert json.loads(cli("verify", saved, "--json").output) == {"valid": True, "problems": []}
    (file,) = data_files(saved, rank=1)
    file.unlink()
    assert "valid" in cli("validate", saved).output
    assert "12 problems" in cli("verify", saved, status=1).output
    first = json.loads(cli("verify", saved, "--json", status=1).output)["problems"][0]
    assert (first["code"], first["tensor"], first["file"]) == (
        "missing_object",
        "layers.0.w",
        str(file),
    )
    cli("validate", saved.parent, status=1)
    cli("validate", saved / "absent", status=2)


def test_diff_sees_through_shardings_and_names_the_first_element(cli, tmp_path):
    changed = W.copy()
    changed[0, 0], changed[5, 1] = -0.0, 9
    save_rows(tmp_path / "a", {"w": W, "x": W}, 2, values={"step": 1})
    save_rows(tmp_path / "b", {"w": changed, "y": W}, 5, values={"step": 2})
    cli("reshard", tmp_path / "a", tmp_path / "c", "--world-size", 7, "--layout", "flat")
    assert cli("diff", tmp_path / "a", tmp_path / "c").output == "identical\n"
    assert cli("diff", tmp_path / "c", tmp_path / "b", status=1).output.splitlines() == [
        "tensor 'x': only in the first",
        "tensor 'y': only in the second",
        "tensor 'w': 2 of 24 elements differ, "
        "first at [0, 0]: 0.0 (0x00000000) and -0.0 (0x80000000)",
        "value 'step': it is 1 in the first and 2 in the second",
        "4 differences",
    ]
    cli("diff", tmp_path / "a", tmp_path / "absent", status=2)


@pytest.mark.parametrize("mesh", ["dp=3,tp=2", "dp=3, tp=2", " dp = 3 tp=2,"])
def test_a_mesh_as_people_type_it(cli, saved, tmp_path, mesh):
    result = cli("reshard", f"{saved}/", tmp_path / "a b", "--mesh", mesh)
    assert "6 ranks" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "say what to change"),
        (["--world-size", "0"], "whole number of at least 1"),
        (["--world-size", "2.5"], "whole number"),
        (["--mesh", "dp"], "dp=4,tp=2"),
        (["--mesh", "dp=2,dp=3"], "distinct"),
        (["--mesh", "dp=0"], "at least 1"),
        (["--mesh", "tp=2"], "add dp=1 to --mesh"),
        (["--mesh", "dp=2", "--world-size", "3"], "just one"),
        (["--world-size", "3", "--layout", "fsdp"], "fsdp2"),
        (["--world-size", "3", "--max-memory", "lots"], "256MiB"),
        (["--world-size", "3", "--max-memory", "1k"], "at least"),
    ],
)
def test_wrong_usage(cli, saved, tmp_path, arguments, words):
    assert words in cli("reshard", saved, tmp_path / "new", *arguments, status=2).output
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("256MiB", 2**28),
        ("256mb", 256_000_000),
        ("0.5G", 2**29),
        (" 2 KiB ", 2048),
        ("77", 77),
        ("77B", 77),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, "size") == size


def test_import_export_and_gc(cli, saved, tmp_path):
    cli("export", saved, tmp_path / "m.safetensors", "--to", "safetensors")
    assert "12 tensors" in cli("import", tmp_path / "m.safetensors", tmp_path / "back").output
    assert (
        "--overwrite"
        in cli("import", tmp_path / "m.safetensors", tmp_path / "back", status=2).output
    )
    cli("diff", saved, tmp_path / "back", "--tensors-only")
    dead = save_rows(saved, {"w": W}, 2, commit=False)
    assert f"removed {dead}" in cli("gc", saved, "--min-age", 0).output


@pytest.mark.parametrize("command", main.commands.values(), ids=main.commands)
def test_every_flag_is_explained_and_in_the_manual(command):
    manual = "".join((REPOSITORY / f"docs/{page}.md").read_text() for page in ("cli", "converting"))
    for option in (each for each in command.params if isinstance(each, click.Option)):
        assert option.help[0] != "["
        assert f"`{option.opts[0]}" in manual or f"[{option.opts[0]}" in manual


def test_a_path_that_is_no_checkpoint_gets_a_hint(cli, saved, tmp_path):
    assert "folders in it: 'checkpoint'" in cli("inspect", tmp_path, status=1).stderr
    cli("export", saved, tmp_path / "hub", "--to", "huggingface")
    for command in (["verify"], ["materialize", tmp_path / "hub"]):
        assert "`anyshard import`" in cli(*command, tmp_path / "hub", status=1).stderr


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_help_and_inspect_import_nothing_heavy(cli, path, dtype):
    """Also compares the output with that of this process."""
    state = {"w": arange(2, 3, dtype=dtype)}
    anyshard.save(path, state, values={"scale": state["w"]})
    forms = ([], ["--ranks"], ["--json"], ["--map", "w"])
    code = f"""if True:
        import sys
        from anyshard._cli.main import main
        for form in {forms}:
            main(["inspect", {str(path)!r}, *form], standalone_mode=False)
        main(["--help"], standalone_mode=False)
        print(*sys.modules, file=sys.stderr)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("".join(cli("inspect", path, *form).output for form in forms))
    modules = set(done.stderr.split())
    packages = {name.split(".")[0] for name in modules} - sys.stdlib_module_names
    heavy = {"zarr", "numcodecs", "tqdm", "torch", "cupy", "jsonschema", "obstore"}
    assert "numpy" in packages
    assert not packages & {*heavy, "tensorstore", "msgpack"}
    assert not modules & {"anyshard._api", "anyshard._write.save", "multiprocessing", "asyncio"}
    assert ("ml_dtypes" in packages) == (dtype == "bfloat16")
    formats = {name.split(".")[2] for name in modules if name.startswith("anyshard._formats.")}
    assert formats <= {"registry", "problems"}


def test_the_entry_point_leaves_the_collector_on():
    code = (
        "import atexit, gc; from anyshard._cli.start import start\n"
        "atexit.register(lambda: print(gc.isenabled())); start()"
    )
    output = subprocess.check_output([sys.executable, "-c", code, "--version"], text=True)
    assert output == f"anyshard {anyshard.__version__}, format 1.1\nTrue\n"


def test_the_public_names_load_on_first_use():
    assert set(anyshard.__all__) <= set(dir(anyshard))
    assert all(getattr(anyshard, name).__name__ == name for name in anyshard.__all__)
    assert not hasattr(anyshard, "absent")


def test_a_terminal_gets_a_progress_bar():
    code = (
        "import time; from anyshard._cli.terminal import progress_bar\n"
        "with progress_bar('reshard') as progress: time.sleep(0.4); progress(512, 1024)"
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run([sys.executable, "-c", code], stderr=theirs, check=True)
    os.close(theirs)
    assert "reshard:  50%" in os.read(ours, 4096).decode()
    os.close(ours)


def test_the_demo_compares_every_element(tmp_path):
    command = [sys.executable, "-m", "anyshard", "demo", "--keep", "kept"]
    output = subprocess.check_output(command, text=True, cwd=tmp_path)
    checkpoint = anyshard.open(tmp_path / "kept/dp3")
    total = sum(info.size for info in checkpoint.tensors.values())
    assert f"{total:,} of {total:,} elements match" in output
    assert checkpoint.world_size == 3
