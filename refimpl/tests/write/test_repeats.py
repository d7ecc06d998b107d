"""A state that is saved or loaded again takes a kept plan, and never a stale one."""

import os
import weakref
from collections import Counter, UserDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count

import ml_dtypes
import numpy as np
import pytest

import anyshard
from anyshard import Error, FlatBuffer, FlatShard, Mesh, Optimizer, ParameterGroup, Shard, _memo
from anyshard._documents import tables
from anyshard._documents.catalog import Catalog, TensorInfo, everywhere
from anyshard._documents.manifest import Declaration
from anyshard._read import rereading
from anyshard._read.save_reader import SaveReader
from anyshard._state import rematching
from anyshard._state.matching import Matching
from anyshard._write import shares

MEMOS = [tables._texts, tables._parsed, shares._plans, rematching._matches, rereading._plans]
MESH = Mesh(dp=2)
ROWS, COLUMNS = MESH.split("dp"), MESH.split("dp", dim=1)
_numbers = count()


def forget():
    for memo in MEMOS:
        memo._entries = ()


@pytest.fixture(autouse=True)
def _start_afresh():
    forget()


@pytest.fixture
def path(tmp_path):
    return lambda: tmp_path / str(next(_numbers))


@pytest.fixture
def planned(monkeypatch):
    """Counts the calls that a kept plan spares."""
    calls = Counter()

    def counted(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: calls.update([name]) or function(*a))

    counted(shares, "resolve_state")
    counted(tables, "encode_tables")
    counted(tables, "parse_tensors")
    counted(Matching, "add")
    counted(SaveReader, "plan_stored")
    return calls


def numbers(seed, shape=(4, 4), dtype=np.float32):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def arrays(seed=0):
    return {name: numbers([seed, n]) for n, name in enumerate("abcdefghij")}


def with_a(make):
    return lambda state: state | {"a": make(state["a"])}


def said(**details):
    return with_a(lambda a: Shard(a, **details))


def flat(state, **details):
    buffer = FlatBuffer("f", Mesh(dp=1), {"a": (4, 4), "b": (4, 4)}, **details)
    joined = np.zeros(buffer.local_length(0), np.float32)
    for name, where in buffer.local_slices(0).items():
        joined[where] = state[name].ravel()
    return {k: v for k, v in state.items() if k not in "ab"} | {"f": FlatShard(joined, buffer)}


def halves(a, order):
    return [Shard(a[n : n + 2].copy(), (4, 4), region=np.s_[n : n + 2, :]) for n in order]


def read_only(a):
    a.flags.writeable = False
    return a


CHANGES = {
    "nothing": dict,
    "name": lambda state: {key.replace("a", "z"): each for key, each in state.items()},
    "order": lambda state: dict(reversed(state.items())),
    "fewer": lambda state: dict(list(state.items())[1:]),
    "shape": with_a(lambda a: a.reshape(2, 8)),
    "dtype": with_a(lambda a: a.astype(np.int32)),
    "byte order": with_a(lambda a: a.astype(">f4")),
    "float16": with_a(lambda a: a.astype(np.float16)),
    "bfloat16": with_a(lambda a: a.astype(ml_dtypes.bfloat16)),
    "void": with_a(lambda a: a.astype(ml_dtypes.bfloat16).view("V2")),
    "transposed": with_a(lambda a: a.T),
    "reversed": with_a(lambda a: a[::-1]),
    "read-only": with_a(read_only),
    "buffer": with_a(memoryview),
    "one place twice": lambda state: state | {"b": state["a"][:]},
    "one array twice": lambda state: state | {"b": state["a"]},
    "shard": said(),
    "role": said(role="buffer"),
    "slot": said(parameter="b", slot="m"),
    "other slot": said(parameter="b", slot="v"),
    "alias": said(aliases=["z"]),
    "taken alias": said(aliases=["b"]),
    "trainable": said(trainable=True),
    "frozen": said(trainable=False),
    "trainable 1": said(trainable=1),
    "attribute 1": said(attributes={"x": [1]}),
    "attribute 1.0": said(attributes={"x": [1.0]}),
    "attribute True": said(attributes={"x": [True]}),
    "attribute array": said(attributes={"x": np.ones(1)}),
    "attribute other array": said(attributes={"x": np.zeros(1)}),
    "logical shape": said(shape=(4, 4)),
    "logical shape in floats": said(shape=(4.0, 4.0)),
    "layout": said(shape=(4, 4), layout=Mesh(dp=1).split("dp")),
    "other layout": said(shape=(4, 4), layout=Mesh(dp=1).split("dp", dim=1)),
    "padding": said(shape=(3, 4), layout=Mesh(dp=1).pad(0, 4)),
    "lost padding": said(shape=(3, 4), layout=Mesh(dp=1).pad(0, 4), discard_padding=True),
    "regions": with_a(lambda a: halves(a, [0, 2])),
    "other regions": with_a(lambda a: halves(a, [2, 0])),
    "flat": flat,
    "flat with gaps": lambda state: flat(state, align=32),
    "flat with others": lambda state: flat(state, offsets=[16, 48]),
}


def outcome(work):
    try:
        return work()
    except Error as error:
        return error.code, error.tensor, error.cause


def content(path):
    checkpoint = anyshard.open(path)
    tensors = [(repr(t), checkpoint.read(t.name).tobytes()) for t in checkpoint.tensors.values()]
    return tensors, checkpoint.values, checkpoint.optimizers


def saved(path, state, **options):
    anyshard.save(path, state, fsync=False, **options)
    return content(path)


def loaded(path, state, **options):
    report = anyshard.open(path).load_into(state, **options)
    shards = [each for v in state.values() for each in (v if type(v) is list else [v])]
    return report, [np.asarray(getattr(each, "array", each)).tobytes() for each in shards]


def check_against_fresh_plans(works):
    """Each gives what it gives a new process, while the plans of all the others are kept."""
    expected = {}
    for name, work in works.items():
        forget()
        expected[name] = outcome(work)
    forget()
    for name in [*reversed(works), *works]:
        assert outcome(works[name]) == expected[name], name
    return expected


@pytest.fixture
def _keep_all(monkeypatch):
    monkeypatch.setattr(_memo, "MOST_ENTRIES", 1000)


def test_new_arrays_and_values_take_the_old_plans(path, planned):
    for step in range(3):
        state, targets = arrays(step), arrays(9)
        optimizer = Optimizer("SGD", {"0": ParameterGroup(["a"], {"lr": 0.1 * step})})
        anyshard.save(place := path(), state, values={"step": step}, optimizers=optimizer)
        (checkpoint := anyshard.open(place)).load_into(targets)
        assert all(np.array_equal(targets[name], state[name]) for name in state)
        assert (checkpoint.values, checkpoint.optimizers) == (
            {"step": step},
            {"optimizer": optimizer},
        )
        assert bool(planned) == (step == 0)
        planned.clear()


def test_the_ranks_of_a_sharded_state_take_their_old_plans(path, planned):
    def cut(state, rank):
        return {k: Shard(v[2 * rank : 2 * rank + 2], (4, 4), ROWS) for k, v in state.items()}

    for step in range(2):
        state, targets, place, save_id = arrays(step), arrays(9), path(), anyshard.new_save_id()
        for rank in range(2):
            anyshard.save_part(place, cut(state, rank), rank=rank, world_size=2, save_id=save_id)
        anyshard.commit(place, save_id=save_id)
        for rank in range(2):
            anyshard.open(place).load_into(cut(targets, rank), rank=rank)
        assert all(np.array_equal(targets[name], state[name]) for name in state)
        assert bool(planned) == (step == 0)
        planned.clear()


def test_a_background_save_takes_the_old_plan(path, planned):
    saver = anyshard.AsyncSaver()
    for step in range(2):
        planned.clear()
        saver.save(place := path(), arrays(step)).wait()
        assert bool(planned) == (step == 0)
        assert np.array_equal(anyshard.open(place).read("j"), arrays(step)["j"])


@pytest.mark.usefixtures("_keep_all")
def test_a_save_follows_every_change_of_its_state(path):
    works = {name: lambda f=f: saved(path(), f(arrays())) for name, f in CHANGES.items()}
    expected = check_against_fresh_plans(works)
    assert expected["trainable 1"][0] == "invalid_argument"
    assert expected["transposed"][0][0][1] == arrays()["a"].T.tobytes()


@pytest.mark.usefixtures("_keep_all")
def test_a_load_follows_every_change_of_its_targets(path):
    anyshard.save(place := path(), arrays())
    works = {k: lambda f=f: loaded(place, f(arrays(9)), rank=0) for k, f in CHANGES.items()}
    for name, options in {
        "cast": {"cast": True},
        "rename": {"rename": {"a": "b", "b": "a"}},
        "other rename": {"rename": lambda name: {"c": "b", "b": "c"}.get(name, name)},
        "lenient": {"strict": False},
        "atomic": {"atomic": True},
    }.items():
        for change in ("nothing", "dtype", "name"):
            make = CHANGES[change]
            works[name, change] = lambda f=make, o=options: loaded(place, f(arrays(9)), rank=0, **o)
    expected = check_against_fresh_plans(works)
    assert expected["one place twice"][:2] == ("mismatch", "b")
    assert expected["transposed"][1][0] == arrays()["a"].tobytes()


@pytest.mark.usefixtures("_keep_all")
def test_a_load_follows_every_change_of_the_checkpoint(path):
    works = {}
    options = [{"chunk_bytes": 64}, {"object_bytes": 128}, {"compression": "zstd"}]
    for change, chosen in [*((f, {}) for f in CHANGES.values()), *((dict, o) for o in options)]:
        place = path()
        with suppress(Error):
            anyshard.save(place, change(arrays(len(works))), fsync=False, **chosen)
            works[place] = lambda place=place: loaded(place, arrays(99))
    assert len(works) > 30
    check_against_fresh_plans(works)


@pytest.mark.usefixtures("_keep_all")
def test_ranks_world_sizes_and_layouts_have_plans_of_their_own(path):
    def job(layout, world_size, source_rank=None, **options):
        place, save_id = path(), anyshard.new_save_id()
        for rank in range(world_size):
            state = arrays(rank if layout else 0)
            shape = (8, 4) if layout is ROWS else (4, 8) if layout else None
            state = {k: Shard(v, shape, layout, source_rank=source_rank) for k, v in state.items()}
            job = {"rank": rank, "world_size": world_size, "save_id": save_id, "fsync": False}
            anyshard.save_part(place, state, **job, **options)
        anyshard.commit(place, save_id=save_id, fsync=False)
        return content(place)

    anyshard.save(whole := path(), {name: numbers(ord(name), (8, 8)) for name in arrays()})

    def load(layout, rank):
        state = {
            k: Shard(np.zeros(layout.local_shape((8, 8), 0), "f4"), None, layout) for k in arrays()
        }
        return loaded(whole, state, rank=rank)

    works = [partial(job, layout, size) for layout in (None, ROWS, COLUMNS) for size in (1, 2, 3)]
    works += [partial(job, None, 2, 1), partial(job, None, 2, spread_replicas=False)]
    works += [partial(load, each, rank) for each in (ROWS, COLUMNS) for rank in (0, 1, 1.0, None)]
    check_against_fresh_plans(dict(enumerate(works)))


def test_equal_tables_over_pieces_in_other_places(path, planned):
    """The first rank's declaration orders the manifest, whatever order the second one stored."""
    for number, order in enumerate([list, reversed, list]):
        state, place, save_id = arrays(number), path(), anyshard.new_save_id()
        for rank, names in enumerate([list(state), order(list(state))]):
            own = {k: Shard(state[k][2 * rank : 2 * rank + 2], (4, 4), ROWS) for k in names}
            anyshard.save_part(place, own, rank=rank, world_size=2, save_id=save_id)
        anyshard.commit(place, save_id=save_id)
        planned.clear()
        assert loaded(place, arrays(9))[1] == [each.tobytes() for each in state.values()]
        assert planned["plan_stored"] == 1
        assert bool(planned["add"]) == (number == 0)


def test_a_delta_reads_its_own_base(path):
    for step in range(2):
        anyshard.save(base := path(), state := arrays(step))
        anyshard.save(delta := path(), {"a": state["a"]}, base=base)
        assert loaded(delta, arrays(9))[1] == [each.tobytes() for each in state.values()]


def test_padding_and_replicas_are_checked_every_time(path):
    padded = np.zeros(4, np.float32)
    state = {"a": Shard(padded, (3,), Mesh(dp=1).pad(0, 4))}
    anyshard.save(path(), state)
    padded[3] = 1
    with pytest.raises(Error, match="its padding"):
        anyshard.save(path(), state)

    def job(seeds):
        place, save_id = path(), anyshard.new_save_id()
        for rank, seed in enumerate(seeds):
            anyshard.save_part(place, arrays(seed), rank=rank, world_size=2, save_id=save_id)
        anyshard.commit(place, save_id=save_id)

    job([0, 0])
    with pytest.raises(Error, match="hold different data"):
        job([0, 1])


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_what_is_changed_in_place_reaches_only_later_saves(path, kind):
    def state_of(attributes, aliases, array):
        return arrays() | {"a": Shard(array, attributes=attributes, aliases=aliases)}

    def info(state):
        anyshard.save(place := path(), state)
        found = anyshard.open(place).tensors["a"]
        return found.attributes, found.aliases, found.shape

    attributes, aliases, array = kind(x=[1]), ["y"], numbers(0)
    state = state_of(attributes, aliases, array)
    assert info(state) == ({"x": [1]}, ("y",), (4, 4))
    attributes["x"].append(2)
    assert info(state) == ({"x": [1, 2]}, ("y",), (4, 4))
    aliases.append("z")
    assert info(state) == ({"x": [1, 2]}, ("y", "z"), (4, 4))
    array.resize((2, 8), refcheck=False)
    assert info(state) == ({"x": [1, 2]}, ("y", "z"), (2, 8))
    tables._texts._entries = ()  # So that the first plan's tensors are encoded again.
    assert info(state_of(kind(x=[1]), ["y"], numbers(0))) == ({"x": [1]}, ("y",), (4, 4))


def test_a_caller_cannot_change_what_another_checkpoint_says(path):
    slot = Shard(numbers(0), parameter="a", slot="m", attributes={"x": 1})
    state = arrays() | {"b": Shard(numbers(1), attributes={"x": [1]}), "m": slot}
    anyshard.save(place := path(), state)
    before, earlier, meddled = content(place), anyshard.open(place), anyshard.open(place)
    meddled.tensors["a"].attributes["x"] = 2
    meddled.tensors["b"].attributes["x"].append(2)
    meddled.slots("a")["m"].attributes["x"] = 2
    assert [earlier.tensors[name].attributes for name in "abm"] == [{}, {"x": [1]}, {"x": 1}]
    assert content(place) == before == saved(path(), state)


def test_damage_is_found_with_a_kept_plan(path):
    anyshard.save(place := path(), arrays())
    expected = loaded(place, arrays(9))
    files = [each for each in place.rglob("*") if each.is_file()]
    noticed = 0
    for file in files:
        sound = file.read_bytes()
        # No digest covers the root, whose length is random: "1.0" could become a sound "1.1".
        middle = 0 if file.parent == place else len(sound) // 3
        file.write_bytes(sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :])
        kept = outcome(lambda: loaded(place, arrays(9)))
        forget()
        assert kept == outcome(lambda: loaded(place, arrays(9)))
        noticed += kept != expected
        file.write_bytes(sound)
        assert loaded(place, arrays(9)) == expected
    assert noticed == len(files) - 2  # A load needs no declaration, nor the index's metadata.


@pytest.mark.usefixtures("_keep_all")
def test_known_tables_count_only_in_their_own_place(monkeypatch):
    info = TensorInfo("a", (2,), np.dtype("f4"), everywhere(1))
    sound = Declaration(Catalog(1, {"a": info}), frozenset()).encode()
    known = sound[sound.index(b'"meshes"') : sound.index(b',"optimizers"')]
    other = known.replace(b'"a"', b'"b"')
    hidden = b'"x":{"y":0,%b,"optimizers":[]},' % known
    patch = sound.replace(b'"role"', b'"patch":true,"role"')
    documents = [
        sound,
        sound.replace(known, other),
        sound.replace(known, hidden + other),
        sound.replace(known, hidden + b'"z":0'),
        sound.replace(known, known + b',"z":[]'),
        sound.replace(b'"values"', b'"tensors":[],"values"'),
        sound.replace(b'"values"', b'"meshes":[],"values"'),
        sound.replace(b'"world_size":1', b'"world_size":2'),
        sound.replace(b'"world_size":1', b'"world_size":true'),
        sound.replace(b'"1.0"', b'"2.0"').replace(b"float32", b"float7"),
        sound[:-1],
        patch,
        patch.replace(b'"1.0"', b'"1.1"'),
        patch.replace(b'"features":[]', b'"features":["patch"]'),
    ]
    works = {each: partial(Declaration.parse, each) for each in documents}
    found = check_against_fresh_plans(works)
    monkeypatch.setattr(tables, "_BEFORE", b"nowhere")  # Each is then parsed whole.
    assert found == {each: outcome(work) for each, work in works.items()}
    assert list(found[documents[2]].catalog.tensors) == ["b"]
    assert found[documents[-1]].patched == {"a"}
    assert found[sound].encode() == sound


def test_no_array_is_kept_alive(path):
    state = flat(arrays(), align=32) | {"z": Shard(numbers(0).T)}
    alive = [weakref.ref(getattr(each, "array", each)) for each in state.values()]
    for _ in range(2):
        anyshard.save(place := path(), state)
        anyshard.open(place).load_into(state, rank=0)
    assert all(memo._entries for memo in MEMOS)
    del state
    assert not any(each() is not None for each in alive)


def test_a_memo_is_bounded_and_drops_what_was_used_longest_ago():
    memo = _memo.Memo()
    for number in range(100):
        memo.remember(number, str(number))
        assert memo.recall(0) == "0"
    assert sum(memo.recall(number) is not None for number in range(100)) == _memo.MOST_ENTRIES
    for key, share in {"a": 0.6, "b": 0.6, "c": 1.1}.items():
        memo.remember(key, key, text_bytes=int(share * _memo.MOST_BYTES))
    assert [memo.recall(key) for key in "abc"] == [None, "b", None]


def test_threads_and_forks_share_plans_and_not_arrays(path):
    def round_trip(seed):
        change = CHANGES[["nothing", "order", "transposed"][seed % 3]]
        anyshard.save(place := path(), state := change(arrays(seed)), fsync=False)
        return loaded(place, change(arrays(999)))[1] == [each.tobytes() for each in state.values()]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trip, range(24)))
    if not (child := os.fork()):
        try:
            os._exit(0 if round_trip(24) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
