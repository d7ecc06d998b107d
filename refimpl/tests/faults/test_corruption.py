"""Damage to any file gives the right data or an Error, and `verify` lists just the lost tensors."""

import random
import re
import shutil

import numpy as np
import pytest

import anyshard
from anyshard import Mesh, Shard
from support.faults.suite import LONG, SEED, effort
from support.helpers import assert_same, chunk, random_bits, save_ranks

SHAPES = {"rows": (9, 7), "columns": (4, 6), "copy": (20,), "owned": (30,), "regions": (6, 2)}
DTYPES = {"columns": "bfloat16", "copy": "int8"}


def tensors_of(step):
    return {
        name: random_bits(shape, DTYPES.get(name, "float32"), seed=(step, number))
        for number, (name, shape) in enumerate(SHAPES.items())
    }


def save(path, step, compression):
    whole, mesh, states = tensors_of(step), Mesh(dp=2), []
    for rank in range(2):
        cuts = {
            "rows": (chunk(whole["rows"], 2, rank), {"layout": mesh.split("dp", 0)}),
            "columns": (chunk(whole["columns"], 2, rank, 1), {"layout": mesh.split("dp", 1)}),
            "copy": (whole["copy"], {}),
            "regions": (
                chunk(whole["regions"], 2, rank),
                {"region": np.s_[3 * rank : 3 * rank + 3]},
            ),
            **({"owned": (whole["owned"], {"layout": mesh.own("dp", 1)})} if rank else {}),
        }
        states.append({name: Shard(a, SHAPES[name], **how) for name, (a, how) in cuts.items()})
    own = [{"rank_values": {"seed": 10 * step + rank}, "values": {"step": step}} for rank in (0, 1)]
    save_ranks(
        path, states, per_rank=own, chunk_bytes=64, object_bytes=128, compression=compression
    )


def files_by_role(path):
    """Keyed without the random parts of their names, so that two steps have the same keys."""
    return {
        re.sub(r"^2[^/]*|[-.][0-9a-f]{12,}", "", str(file.relative_to(path))): file
        for file in sorted(path.rglob("*"))
        if file.is_file()
    }


class Saved:
    def __init__(self, top, compression):
        self.path, self.tensors = top / "step-1", tensors_of(1)
        save(self.path, 1, compression)
        save(top / "step-2", 2, compression)
        self.files = dict(sorted(files_by_role(self.path).items()))
        self.twins = files_by_role(top / "step-2")
        self.intact = {role: file.read_bytes() for role, file in self.files.items()}

    def check(self, changes):
        """Give files other content, or None to delete them, and return the tensors lost."""
        for role, data in changes.items():
            self.files[role].unlink() if data is None else self.files[role].write_bytes(data)
        try:
            return self._lost([role for role in changes if changes[role] != self.intact[role]])
        finally:
            for role in changes:
                self.files[role].write_bytes(self.intact[role])

    def _lost(self, changed):
        problems = ()
        try:
            anyshard.verify(self.path, threads=1)
        except anyshard.Error as error:
            problems = error.problems or (error,)
        # No digest covers the root, so a change there that means nothing, such as to a later
        # minor version, passes.
        assert bool(problems) == bool(changed) or changed == ["zarr.json"], changed
        try:
            checkpoint = anyshard.open(self.path, threads=1)
        except anyshard.Error:
            assert problems and {"zarr.json", "/zarr.json"} & set(changed)
            return set(SHAPES)
        assert (set(checkpoint.tensors), checkpoint.values) == (set(SHAPES), {"step": 1})
        files, lost = {str(self.files[role]) for role in changed}, set()
        assert {each.file for each in problems} <= files
        for name, array in self.tensors.items():
            try:
                assert_same(checkpoint.read(name), array)
            except anyshard.Error as error:
                assert (error.tensor, error.file in files) == (name, True)
                lost.add(name)
        for rank in range(2):
            try:
                assert checkpoint.rank_values(rank, 2) == {"seed": 10 + rank}
            except anyshard.Error:
                assert f"/rank-{rank:05d}/zarr.json" in changed
        assert {each.tensor for each in problems} - {None} == lost, changed
        if not any("rank-00001" in role for role in changed):
            assert "owned" not in lost
        if not any("float32" in role or role.count("/") < 3 or "index" in role for role in changed):
            assert lost <= set(DTYPES)
        return lost


@pytest.fixture(params=[None, "zstd", "blosc"])
def saved(request, top):
    return Saved(top, request.param)


def test_a_bit_flipped_anywhere(saved):
    chance, losses = random.Random(SEED), set()
    for role, data in saved.intact.items():
        for at in range(len(data)) if LONG else chance.sample(range(len(data)), 4):
            flipped = bytearray(data)
            flipped[at] ^= 1 << chance.randrange(8)
            losses.add(len(saved.check({role: flipped})))
    assert {0, 1, len(SHAPES)} <= losses


def test_every_bit_of_the_root(top):
    saved = Saved(top, None)
    data = saved.intact["zarr.json"]
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        saved.check({"zarr.json": flipped})


def test_each_file_deleted_emptied_zeroed_truncated_or_extended(saved):
    chance = random.Random(SEED)
    for role, data in saved.intact.items():
        cuts = [data[:at] for at in chance.sample(range(1, len(data)), effort(1, 20))]
        for changed in (None, b"", bytes(len(data)), data[:-1], data + b"\0", *cuts):
            saved.check({role: changed})


def test_each_file_replaced_by_its_twin_from_another_step(saved):
    assert saved.twins.keys() == saved.files.keys()
    for role, twin in saved.twins.items():
        assert saved.check({role: twin.read_bytes()}) or "/c." not in role


def test_files_swapped(saved):
    pairs = [(first, second) for first in saved.files for second in saved.files if first < second]
    alike = [(a, b) for a, b in pairs if len(saved.intact[a]) == len(saved.intact[b])]
    assert alike
    for first, second in pairs if LONG else alike + random.Random(SEED).sample(pairs, 20):
        saved.check({first: saved.intact[second], second: saved.intact[first]})


def test_several_faults_at_once(saved):
    chance = random.Random(SEED)
    inner = [role for role in saved.files if "rank-" in role]
    for _ in range(effort(20, 1000)):
        roles = chance.sample(inner, chance.randint(2, 5))
        twins = {role: saved.twins[role].read_bytes() for role in roles}
        saved.check({role: chance.choice([None, b"", twins[role]]) for role in roles})


def test_a_whole_rank_from_another_step(saved):
    ours, theirs = (next(saved.path.parent.glob(f"step-{n}/*/rank-00001")) for n in (1, 2))
    shutil.rmtree(ours)
    shutil.copytree(theirs, ours)
    with pytest.raises(anyshard.Error) as caught:
        anyshard.verify(saved.path)
    assert {each.tensor for each in caught.value.problems} >= set(SHAPES) - {"copy"}


@pytest.mark.parametrize("operation", ["reshard", "export", "diff"])
def test_damage_is_not_copied_into_something_that_looks_sound(saved, operation, top):
    file = saved.files["/rank-00001/parameter.float32/c.0"]
    file.write_bytes(saved.twins["/rank-00001/parameter.float32/c.0"].read_bytes())
    with pytest.raises(anyshard.Error) as caught:
        if operation == "reshard":
            anyshard.reshard(saved.path, top / "out", compression="zstd")
        elif operation == "export":
            anyshard.export(saved.path, top / "out", to="safetensors")
        else:
            anyshard.diff(saved.path, saved.path)
    assert (caught.value.code, caught.value.file) == ("corrupt", str(file))
    assert not (top / "out").exists()


def test_a_lost_base_costs_the_tensors_that_it_supplied(top):
    anyshard.save(top / "base", {"frozen": np.ones(3)})
    anyshard.save(top / "delta", {"adapter": np.ones(2)}, base=top / "base")
    shutil.rmtree(top / "base")
    with pytest.raises(anyshard.Error) as caught:
        anyshard.verify(top / "delta")
    assert [(each.tensor, each.code) for each in caught.value.problems] == [
        ("frozen", "base_mismatch")
    ]
