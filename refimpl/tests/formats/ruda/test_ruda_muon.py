"""ruda's three Muon records: flat shards, rows or columns, and whole matrices."""

from functools import partial

import pytest

import anyshard
from support import ruda_writer as ruda
from support.helpers import assert_same, refused
from support.ruda_examples import BIG_ID, imported, numbers, trained
from support.ruda_writer import Param, idstr

# In a module's order, which is not that of the ids. Matrix 6 has never been updated.
PARAMS = [
    trained(BIG_ID, (5, 3), "bfloat16", "sgd"),
    trained(4, (7,), "float32", "amsgrad"),
    trained(2, (2, 7), "float32", "sgd"),
    Param(6, numbers((4, 4))),
    Param(5, numbers((3,))),
]
BALANCED = {
    1: {2: (1, [7]), 6: (1, [4]), BIG_ID: (0, [5])},
    2: {2: (1, [4, 3]), 6: (1, [2, 2]), BIG_ID: (0, [3, 2])},
    3: {2: (1, [3, 2, 2]), 6: (1, [2, 1, 1]), BIG_ID: (0, [2, 2, 1])},
}


def split_job(cuts, *, with_model=True):
    builders = {"optimizer": lambda rank, world: ruda.split_muon(PARAMS, cuts[world], rank, world)}
    if with_model:
        builders["model"] = lambda rank, world: ruda.plain_module(PARAMS, cuts[world], rank)
    return builders


def test_flat_shards(resharded):
    params = [
        trained(1, (5, 3), "bfloat16", "sgd"),
        trained(2, (2, 2), "bfloat16", "master of sgd"),
        trained(3, (3, 1), "float16", "master alone"),
        trained(4, (7,), "float32", "amsgrad"),
        trained(BIG_ID, (2,), "bfloat16", "master"),
        Param(6, numbers((4, 4))),
        Param(7, numbers((3,)), trainable=False),
    ]
    ckpt = resharded(model=partial(ruda.module, params), optimizer=partial(ruda.flat_muon, params))
    assert len(ckpt.optimizers["optimizer"].groups["muon"].parameters) == 4
    assert_same(ckpt.read(f"optimizer/{idstr(2)}/momentum_buffer"), numbers((2, 2), seed=2))


def test_the_manifest_and_the_placement_each_keep_their_order(resharded):
    def build(rank, world):
        item = ruda.flat_muon(PARAMS, rank, world)
        item[2].reverse()
        return item

    resharded(optimizer=build)


@pytest.mark.parametrize("with_model", [True, False])
@pytest.mark.parametrize(("old", "new"), [(3, 2), (3, 3), (2, 1), (1, 3)])
def test_rows_and_columns(resharded, old, new, with_model):
    ckpt = resharded(old, new, **split_job(BALANCED, with_model=with_model))
    name = "layers.2.w" if with_model else idstr(2)
    assert_same(ckpt.read(ckpt.slots(name)["momentum_buffer"].name), numbers((2, 7), seed=1))


def test_a_manifest_of_whole_shapes_stays_one(resharded):
    def build(rank, world):
        item = ruda.split_muon(PARAMS, BALANCED[world], rank, world)
        for entry, p in zip(item[2], PARAMS, strict=True):
            entry[1] = list(p.value.shape)
        return item

    resharded(optimizer=build)


@pytest.mark.parametrize("new", [3, 2])
def test_unequal_cuts_are_kept_until_a_rule_replaces_them(resharded, new):
    unequal = {2: (1, [1, 1, 5]), 6: (1, [1, 2, 1]), BIG_ID: (0, [1, 3, 1])}
    resharded(3, new, options={"split_rule": "balanced"}, **split_job(BALANCED | {3: unequal}))


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"world_size": 5}, "resize_refused", ["layers.3.w", "[1, 1, 1, 1, 0]"]),
        ({"layout": "flat"}, "invalid_argument", ["rows or columns", "layout='fsdp2'"]),
    ],
)
def test_a_cut_that_ruda_would_refuse_is_not_exported(tmp_path, options, code, words):
    ckpt = imported(ruda.write_job(tmp_path / "old", 3, **split_job(BALANCED)))
    anyshard.reshard(ckpt.path, tmp_path / "moved", fsync=False, **options)
    with refused(code, *words):
        anyshard.export(tmp_path / "moved", tmp_path / "new", to="ruda")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("options", [{}, {"layout": "flat"}])
@pytest.mark.parametrize(("old", "new"), [(1, 1), (3, 2)])
def test_whole_matrices_are_on_every_rank(resharded, old, new, options):
    resharded(
        old,
        new,
        options=options,
        model=lambda rank, world: ruda.plain_module(PARAMS, {}, rank),
        optimizer=lambda rank, world: ruda.whole_muon(PARAMS),
    )


def test_stages_keep_their_own_parameters(resharded):
    stages = [PARAMS[:2], PARAMS[2:]]
    resharded(2, 2, optimizer=lambda rank, world: ruda.whole_muon(stages[rank]))


def test_a_record_with_no_matrix_left_is_not_exported(tmp_path):
    builders = {"model": partial(ruda.module, PARAMS), "optimizer": partial(ruda.flat_muon, PARAMS)}
    job = ruda.write_job(tmp_path / "old", 2, **builders)
    with refused("invalid_argument", "needs a matrix"):
        anyshard.export(job, tmp_path / "new", to="ruda", select=idstr(4))
