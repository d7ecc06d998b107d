"""Random chains of operations, from random layouts into random layouts, against NumPy."""

import os
import tempfile

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import anyshard
from anyshard_conformance import oracle, strategies
from anyshard_conformance.reference import _layout
from anyshard_conformance.strategies.choices import one_in, pick
from support.chains import Chain
from support.helpers import assert_same, save_ranks

EXAMPLES = int(os.environ.get("ANYSHARD_EXAMPLES", 150))


def save_in_any_layouts(draw, path, tensors):
    """With a slot for each, which holds its negative, in a layout of its own."""
    mesh = draw(strategies.meshes(pick(draw, (1, 2, 3, 4))))
    states = [{} for _ in oracle.ranks_of(mesh)]
    for name, array in tensors.items():
        slot = {"parameter": name, "slot": "m"}
        for key, whole, details in (name, array, {}), (anyshard.slot_name(name, "m"), -array, slot):
            layout = draw(strategies.layouts(array.shape, mesh))
            for rank, state in enumerate(states):
                if (positions := oracle.view(array.shape, layout, rank)) is not None:
                    local = oracle.take(whole, positions)
                    state[key] = anyshard.Shard(local, array.shape, _layout(layout), **details)
    save_ranks(path, states)


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_any_share_of_any_chain_is_what_numpy_makes(data):
    chain = Chain(data.draw, lossless=False)
    with tempfile.TemporaryDirectory() as folder:
        save_in_any_layouts(data.draw, folder, chain.source)
        checkpoint = anyshard.open(folder, transform=chain.steps)
        assert {n for n, i in checkpoint.tensors.items() if not i.slot} == chain.tensors.keys()
        for name, expected in chain.tensors.items():
            assert_same(checkpoint.read(name), expected)
        for name in list(chain.tensors)[-3:]:
            expected, slot = chain.tensors[name], anyshard.slot_name(name, "m")
            mesh = data.draw(strategies.meshes())
            layout = data.draw(strategies.layouts(expected.shape, mesh))
            rank = pick(data.draw, oracle.ranks_of(mesh))
            if (positions := oracle.view(expected.shape, layout, rank)) is None:
                continue
            dtype = np.int64 if one_in(data.draw, 3) else np.int32
            weight, moment = (np.full(positions.shape, 7777, dtype, order) for order in "CF")
            state = {name: weight, slot: moment}
            shards = {
                n: anyshard.Shard(a, expected.shape, _layout(layout)) for n, a in state.items()
            }
            atomic = one_in(data.draw, 4)
            checkpoint.load_into(shards, rank=rank, partial=True, cast=True, atomic=atomic)
            kept = np.where(expected, expected, 7777)
            assert_same(weight, oracle.take(kept, positions).astype(dtype))
            assert_same(moment, oracle.take(-expected, positions).astype(dtype))

            region = data.draw(strategies.regions(expected.shape))
            found = checkpoint.read(name, region=anyshard.Region(**region))
            wanted = oracle.take(expected, oracle.region_view(expected.shape, region))
            assert found.ravel().tolist() == wanted.ravel().tolist()


@settings(max_examples=EXAMPLES // 3)
@given(st.data())
def test_the_inverse_of_a_chain_that_loses_nothing_gives_the_source_back(data):
    chain = Chain(data.draw, lossless=True)
    with tempfile.TemporaryDirectory() as folder:
        source, there, back = (f"{folder}/{name}" for name in ("source", "there", "back"))
        save_in_any_layouts(data.draw, source, chain.source)
        options = {"layout": pick(data.draw, ("fsdp2", "flat")), "fsync": False}
        anyshard.reshard(source, there, world_size=3, transform=chain.steps, **options)
        for name, expected in chain.tensors.items():
            assert_same(anyshard.open(there).read(anyshard.slot_name(name, "m")), -expected)
        anyshard.reshard(there, back, world_size=2, transform={"inverse": chain.steps}, **options)
        assert anyshard.diff(source, back) == []
