"""What a save and a commit refuse, and that nothing committed is lost when they do."""

import numpy as np
import pytest

import anyshard
from anyshard import Mesh, Shard
from support.helpers import (
    arange,
    assert_same,
    data_files,
    files_under,
    refused,
    save_ranks,
    save_rows,
)

ROWS = Mesh(dp=2).split("dp")


def save_rank(path, save_id, rank, state=None, world_size=2):
    state = {"w": Shard(arange(2) + rank, (4,), ROWS)} if state is None else state
    return anyshard.save_part(path, state, rank=rank, world_size=world_size, save_id=save_id)


@pytest.mark.parametrize(
    ("value", "code", "words"),
    [
        (Shard(arange(3), (4,), ROWS), "mismatch", "rank 0 holds shape (2,)"),
        (Shard(arange(2), (4,)), "mismatch", "shape (4,)"),
        (Shard(arange(2), layout=ROWS), "invalid_argument", "logical shape"),
        (Shard(arange(2), (6,), Mesh(dp=3).split("dp")), "invalid_layout", "world size is 2"),
        (Shard(arange(2), (1,), Mesh(dp=2).pad(0, 2)), "nonzero_padding", "discard_padding"),
        (
            Shard(arange(2, 2).ravel(), (2, 1), Mesh(dp=2).pad(1, 2).flatten()),
            "nonzero_padding",
            "lost",
        ),
        (
            Shard(arange(0), (0,), Mesh(dp=2).pad(0, 2**32 + 1, per_rank=2**32)),
            "limit_exceeded",
            "padded",
        ),
        (Shard(arange(2), slot="m"), "invalid_argument", "needs its parameter"),
        (Shard(arange(2), role="weight"), "invalid_argument", "role 'weight'"),
        (Shard(arange(2), aliases=["w"]), "invalid_argument", "alias"),
        (np.array(["text"]), "invalid_argument", "dtype"),
        (np.array([None]), "invalid_argument", "object"),
        (7, "invalid_argument", "values="),
        ({"nested": arange(2)}, "invalid_argument", "dict"),
    ],
)
def test_bad_state_is_refused_before_anything_is_written(path, value, code, words):
    with refused(code, "tensor 'w'", words):
        save_rank(path, anyshard.new_save_id(), 0, {"fine": arange(2), "w": value})
    assert not path.exists()


def test_padding_can_be_discarded(path):
    anyshard.save(
        path, {"w": Shard(arange(2) + 5, (1,), Mesh(dp=1).pad(0, 2), discard_padding=True)}
    )
    assert anyshard.open(path).read("w").tolist() == [5]


@pytest.mark.parametrize(
    ("second", "code", "words"),
    [
        (Shard(arange(1), (3,), ROWS), "disagreement", "shape"),
        (Shard(np.zeros(2), (4,), ROWS), "disagreement", "dtype"),
        (Shard(arange(2), (4,), Mesh(dp=2).split("dp", 0, "balanced")), "disagreement", "layout"),
        (Shard(arange(2), (4,), ROWS, trainable=False), "disagreement", "trainable"),
        (Shard(arange(2), (4,), ROWS, attributes={"bits": 4}), "disagreement", "attributes"),
        (None, "gap", "[2:4]"),
    ],
)
def test_ranks_that_disagree_leave_the_old_checkpoint(path, second, code, words):
    anyshard.save(path, {"old": arange(3)})
    states = [{"w": Shard(arange(2), (4,), ROWS)}, {"w": second} if second else {}]
    with refused(code, "tensor 'w'", "rank 1", words, path):
        save_ranks(path, states, overwrite=True)
    assert_same(anyshard.open(path).read("old"), arange(3))


def test_replicas_must_hold_the_same_bits_unless_one_is_named(path):
    with refused("disagreement", "'w'", "ranks 0 and 1"):
        save_ranks(path, [{"w": np.array([0.0])}, {"w": np.array([-0.0])}])
    save_ranks(path, [{"w": Shard(np.array([rank]), source_rank=1)} for rank in range(3)])
    assert anyshard.open(path).read("w").tolist() == [1]


@pytest.mark.parametrize("saver", ["now", "in the background"])
def test_replicas_are_spread_unless_the_job_is_mixed(tmp_path, saver):
    def storers(path, **options):
        with anyshard.AsyncSaver() as background:
            save_part = anyshard.save_part if saver == "now" else background.save_part
            for rank in range(2):
                state = {"a": arange(3), "b": arange(3)}
                save_part(path, state, rank=rank, world_size=2, save_id="s", **options)
        anyshard.commit(path, save_id="s")
        return [rank for rank in range(2) if data_files(path, rank)]

    assert storers(tmp_path / "own") == [0, 1]
    assert storers(tmp_path / "mixed", spread_replicas=False) == [0]


def test_shared_values_must_agree(path):
    with refused("disagreement", "'step'", "rank 0 has 1", "rank 1 has 1.0"):
        save_ranks(path, [{}, {}], per_rank=[{"values": {"step": 1}}, {"values": {"step": 1.0}}])


def test_overlapping_regions(path):
    states = [{"w": Shard(arange(3), (5,), region=np.s_[at : at + 3])} for at in (0, 2)]
    with refused("overlap", "'w'", "element [2]", "ranks 0, 1"):
        save_ranks(path, states)


def test_a_missing_rank_can_still_arrive(path):
    save_id = anyshard.new_save_id()
    with refused("missing_rank", "no rank"):
        anyshard.commit(path, save_id=save_id)
    save_rank(path, save_id, 1)
    with refused("missing_rank", "rank 0 of 2"):
        anyshard.commit(path, save_id=save_id)
    save_rank(path, save_id, 0)
    anyshard.commit(path, save_id=save_id)
    assert anyshard.open(path, id=save_id).read("w").tolist() == [0, 1, 1, 2]


def test_world_sizes_must_agree(path):
    save_rank(path, "s", 0, {})
    save_rank(path, "s", 1, {}, world_size=3)
    with refused("disagreement", "world size"):
        anyshard.commit(path, save_id="s")


@pytest.mark.parametrize("save_id", ["", "../x", "A", "a/b", "zarr.json", "a\n", None])
def test_a_save_id_is_never_a_path(path, save_id):
    with refused("invalid_argument", "new_save_id"):
        save_rank(path, save_id, 0)


def test_a_second_writer_of_a_rank_changes_nothing(path):
    save_rank(path, "s", 0)
    before = files_under(path)
    with refused("exists", "rank 0"):
        save_rank(path, "s", 0, {"w": Shard(arange(2) + 9, (4,), ROWS)})
    assert files_under(path) == before


def test_receipts_admit_no_other_parts(tmp_path):
    receipts = [save_rank(tmp_path / "a", "s", rank) for rank in range(2)]
    stranger = save_rank(tmp_path / "b", "s", 1)
    for wrong in ([receipts[0]], [receipts[0], stranger]):
        with refused("conflict", "rank 1"):
            anyshard.commit(tmp_path / "a", save_id="s", receipts=wrong)
    anyshard.commit(tmp_path / "a", save_id="s", receipts=[list(each) for each in receipts])


def test_a_part_that_lost_a_file_does_not_replace_a_checkpoint(path):
    old = anyshard.save(path, {"old": arange(3)})
    save_id = save_rows(path, {"w": arange(4)}, 2, commit=False)
    (lost,) = data_files(path, rank=1)
    lost.unlink()
    with refused("missing_object", lost):
        anyshard.commit(path, save_id=save_id, overwrite=True)
    assert anyshard.open(path).id == old


def test_a_commit_can_be_repeated_but_not_revived(path):
    first = save_rows(path, {"w": arange(4)}, 2)
    before = files_under(path)
    anyshard.commit(path, save_id=first)
    assert files_under(path) == before

    second = anyshard.save(path, {"w": arange(5)}, overwrite=True)
    for name, data in before.items():  # As if the removal of the old save had not happened.
        if name.parts[0] == first:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    with refused("conflict", "ahead"):
        anyshard.commit(path, save_id=first, overwrite=True)
    assert [dead.save_id for dead in anyshard.gc(path, min_age=0)] == [first]
    assert anyshard.open(path).id == second


def test_overwriting_is_asked_for_and_keeps_other_files(path):
    anyshard.save(path, {"w": arange(3)})
    (path / "config.json").write_text("{}")
    opened = anyshard.open(path)
    with refused("exists", "overwrite=True", path):
        anyshard.save(path, {"w": arange(3) + 1})
    new = anyshard.save(path, {"w": arange(3) + 2}, overwrite=True)
    assert {child.name for child in path.iterdir()} == {"zarr.json", "config.json", new}
    with refused("missing_object", "'w'", opened.id):
        opened.read("w")
    with refused("conflict", opened.id, new):
        anyshard.open(path, id=opened.id)


def test_a_destination_that_is_something_else_is_left_alone(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "zarr").mkdir()
    (tmp_path / "zarr/zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    before = files_under(tmp_path)
    with refused("exists", "other files"):
        anyshard.save(tmp_path, {"w": arange(1)})
    for name in ("file", "zarr"):
        with refused("not_a_checkpoint", name):
            anyshard.save(tmp_path / name, {"w": arange(1)}, overwrite=True)
    assert files_under(tmp_path) == before


def test_a_failed_save_leaves_nothing(path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        anyshard.save(path, {"w": arange(9)}, progress=interrupt)
    assert not path.exists()


def test_gc_removes_an_abandoned_save_which_then_cannot_commit(path):
    kept = anyshard.save(path, {"w": arange(3)})
    dead = save_rows(path, {"w": arange(4)}, 2, commit=False)
    (path / dead / "notes.txt").write_text("mine")
    before = files_under(path)
    assert anyshard.gc(path) == []
    assert [each.save_id for each in anyshard.gc(path, min_age=0, dry_run=True)] == [dead]
    assert files_under(path) == before

    assert [each.save_id for each in anyshard.gc(path, min_age=0)] == [dead]
    with refused("conflict", "gc"):
        anyshard.commit(path, save_id=dead, overwrite=True)
    anyshard.gc(path, min_age=0)
    assert [file.name for file in files_under(path / dead)] == ["notes.txt"]
    assert anyshard.open(path).id == kept
    anyshard.verify(path)
