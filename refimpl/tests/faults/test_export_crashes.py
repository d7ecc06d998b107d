"""A signal, a power cut or a failing disk at every system call of an export."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import anyshard
from support.faults.cuts import PLACE, failing_from, images_after_cuts, restored
from support.faults.disk import Disk, image_of
from support.faults.suite import effort, tensors_of
from support.helpers import files_under, refused, save_rows

FORMATS = {
    "one file": {"to": "huggingface"},
    "shards": {"to": "huggingface", "max_file_size": 100},
    "dcp": {"to": "dcp"},
    "zarr": {"to": "zarr"},
    "boostr": {"to": "boostr"},
    "ruda": {"to": "ruda"},
}
SEVERAL = effort(["shards", "zarr", "ruda"], [name for name in FORMATS if name != "one file"])
TOKENIZER = {"tokenizer.json": b"{}"}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Exports:
    """Step 1 has a tensor and a rank that step 2 lacks, so some of its files have to go."""

    def __init__(self, top, tmp_path, name):
        self.top, self.path, self.options, self.sources = top, top / PLACE, FORMATS[name], tmp_path
        self.whole = {}
        for step, extra in ((1, {"old": tensors_of(1)["w"]}), (2, {})):
            tensors = {"w": tensors_of(step)["w"], "b": tensors_of(step)["w"]} | extra
            state = {n: anyshard.Shard(a, trainable=False) for n, a in tensors.items()}
            if name == "boostr":
                save_rows(tmp_path / str(step), tensors, 4 - step, values={"step": step})
            elif name == "ruda":
                anyshard.save(tmp_path / "one", state, overwrite=True)
                anyshard.reshard(
                    tmp_path / "one", tmp_path / str(step), world_size=4 - step, layout="flat"
                )
            else:
                anyshard.save(tmp_path / str(step), state)
            self.run(tmp_path / "whole" / str(step), step)
            self.whole[step] = self.visible(tmp_path / "whole" / str(step))

    def run(self, path, step=2, **options):
        source = self.sources / str(step)
        anyshard.export(source, path, overwrite=True, threads=1, **self.options, **options)

    def start(self):
        self.run(self.path, 1)
        (self.path / "tokenizer.json").write_bytes(b"{}")
        return image_of(self.top)

    def visible(self, path):
        return {str(n): data for n, data in files_under(path).items() if ".tmp/" not in str(n)}

    def step(self):
        found = self.visible(self.path)
        return next((n for n, files in self.whole.items() if found == files | TOKENIZER), None)

    def begin_another(self):
        with suppress(ZeroDivisionError):
            self.run(self.path, progress=lambda *_: 1 / 0)
        assert not list(self.top.rglob("*.tmp"))


@pytest.mark.parametrize("name", ["one file", *SEVERAL])
def test_a_power_cut_in_an_overwrite(top, tmp_path, name):
    exports = Exports(top, tmp_path, name)
    exports.start()
    during, after = images_after_cuts(top, exports.run, scans=True)
    seen = set()
    for image in during:
        path = restored(image, top)
        seen.add(step := exports.step())
        if step is None:  # It was cut in the swap. What is there is of one export, and is refused.
            found = exports.visible(path).items()
            assert any(found <= (files | TOKENIZER).items() for files in exports.whole.values())
            with pytest.raises(anyshard.Error):
                anyshard.diff(path, path)
        exports.begin_another()
        assert exports.step() in (1, 2)
    assert seen == ({1, 2} if name == "one file" else {1, 2, None})
    assert {restored(image, top) and exports.step() for image in after} == {2}


@pytest.mark.parametrize("to", ["safetensors", "dcp"])
def test_a_power_cut_in_a_first_export(top, tmp_path, to):
    anyshard.save(source := tmp_path / "source", tensors_of(1))

    def run(path):
        anyshard.export(source, path, to=to, overwrite=True, threads=1)

    during, after = images_after_cuts(top, run, scans=True)
    for image in [*during, *after]:
        if (path := restored(image, top)).exists() or image in after:
            assert anyshard.diff(source, path, tensors_only=True) == []
        run(path)
        assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("name", ["one file", *SEVERAL])
@pytest.mark.parametrize("once", [True, False])
def test_an_error_from_every_system_call(top, tmp_path, name, once):
    exports = Exports(top, tmp_path, name)
    start, refusals = exports.start(), 0
    for number in itertools.count():
        path = restored(start, top)
        before = failing_from(number, OSError(errno.ENOSPC, "No space left"), once=once)
        try:
            with Disk(top, scans=True).watching(before):
                exports.run(path)
            assert exports.step() == 2
        except anyshard.Error as error:
            assert (error.code, "No space left" in str(error)) == ("storage", True), error
            refusals += 1
            if not once:  # The disk refused to move anything back, too.
                exports.begin_another()
            assert exports.step() in (1, 2)
        if not before.fired:
            break
    assert refusals > 5


@pytest.mark.parametrize("name", SEVERAL)
def test_ctrl_c_at_every_system_call(top, tmp_path, name):
    exports = Exports(top, tmp_path, name)
    start, seen = exports.start(), set()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for number in itertools.count():
            path, calls = restored(start, top), itertools.count()

            def before(name, file, calls=calls, number=number):
                if next(calls) >= number:
                    signal.raise_signal(signal.SIGINT)

            with suppress(KeyboardInterrupt), Disk(top, scans=True).watching(before):
                exports.run(path)
                break
            seen.add(exports.step())
            exports.begin_another()  # It would be refused if the lock were still held.
    finally:
        signal.signal(signal.SIGINT, handler)
    assert seen == {1, 2}


SIGNALLED = """
import os, sys
from anyshard._cli.start import start
call, number = getattr(os, name := sys.argv.pop()), int(sys.argv.pop())
setattr(os, name, lambda *given: (call(*given), os.kill(os.getpid(), number))[0])
start()
"""


@pytest.mark.parametrize(
    ("number", "call", "step"),
    [(signal.SIGTERM, "fsync", 1), (signal.SIGTERM, "replace", 2), (signal.SIGKILL, "fsync", 1)],
)
def test_a_real_signal_ends_the_command(top, tmp_path, number, call, step):
    exports = Exports(top, tmp_path, "dcp")
    exports.start()
    arguments = ["export", tmp_path / "2", exports.path, "--to=dcp", "--overwrite", "--threads=1"]
    done = subprocess.run([sys.executable, "-c", SIGNALLED, *arguments, str(number.value), call])
    assert (done.returncode, exports.step()) == (-number, step)
    assert bool(list(top.rglob("*.tmp"))) == (number == signal.SIGKILL)
    exports.begin_another()


@pytest.mark.parametrize("is_first", [True, False])
def test_a_running_export_is_not_taken_for_a_dead_one(top, tmp_path, is_first):
    exports = Exports(top, tmp_path, "dcp")
    if not is_first:
        exports.start()

    def another(done, total):
        with refused("conflict", "another export"):
            exports.run(exports.path, 1)

    exports.run(exports.path, progress=another)
    assert exports.whole[2].items() <= exports.visible(exports.path).items()
