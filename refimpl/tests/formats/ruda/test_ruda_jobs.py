"""Whole jobs that ruda saved go to other ranks, or say which part of them cannot."""

import json
import shutil

import pytest

import anyshard
from anyshard import Accumulation, Mesh
from support import rust
from support.foreign import imported
from support.helpers import assert_same, refused
from support.rust import edit_record, read_record, records_in, said

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DOWN, UP = "gj8omjd6h9agm", "pnvg83ueancac"


def ruda(case, ranks=None):
    return rust.saved("ruda", case, ranks)


def resized(source, folder, **options):
    folder.mkdir(exist_ok=True)
    return rust.resized(source, folder, "ruda", **options)


def item_of(file):
    return read_record(file)["item"]


def each_rank(job, name, change):
    for file in job.glob(f"*/{name}"):
        edit_record(file, change)


@pytest.mark.parametrize("between", [1, 4, 13])
@pytest.mark.parametrize("case", ["job-training-record", "job-parts", "fsdp-muon-master"])
def test_any_number_of_ranks_is_on_the_way_to_rudas_own(tmp_path, case, between):
    middle = resized(ruda(case), tmp_path / "first", world_size=between)
    assert len(list(middle.glob("rank-*"))) == between
    new = resized(middle, tmp_path / "second", world_size=2)
    assert records_in(new) == records_in(ruda(case, 2))


def test_the_commands_resize_a_job(tmp_path, cli):
    cli("import", ruda("job-training-record"), tmp_path / "ckpt")
    cli("reshard", tmp_path / "ckpt", tmp_path / "five", "--world-size", 5)
    result = cli("export", tmp_path / "five", tmp_path / "new", "--to", "ruda")
    assert "warning" not in result.output
    assert records_in(tmp_path / "new") == records_in(ruda("job-training-record", 5))


def test_samples_that_no_rank_has_consumed_keep_their_order(tmp_path):
    """The ranks are not equally far, and their lists are too long to be parsed with the rest."""
    job, size = rust.copied("ruda", "job-parts", tmp_path / "job"), 200_001
    order, done = list(range(size))[::-1], [5, 0, 2]
    for rank in range(3):
        counts = dict.fromkeys(("source_length", "epoch_size", "scope_size"), size)
        own = counts | {"indices": order[rank::3], "committed": done[rank]}
        edit_record(job / f"rank-{rank}/sampler.mpk", lambda item, own=own: item.update(own))
    left = [index for place, index in enumerate(order) if place // 3 >= done[place % 3]]
    new = resized(job, tmp_path, world_size=4)
    for rank in range(4):
        state = item_of(new / f"rank-{rank}/sampler.mpk")
        assert (state["indices"], state["carried_consumed"]) == (left[rank::4], 7)
        assert (state["scope_size"], state["committed"], state["rank"]) == (size - 7, 0, rank)


def import_grid_with_samplers(job, path):
    rust.copied("ruda", "fsdp-tp", job)
    for rank in range(4):
        shutil.copy(ruda("job-parts", 2) / f"rank-{rank // 2}/sampler.mpk", job / f"rank-{rank}")
    grid = Mesh(dp=2, tp=2)
    imported(job, path, mesh=grid, layout={UP: grid.split("tp", 1), DOWN: grid.split("tp", 0)})


@pytest.mark.parametrize(
    ("options", "places"),
    [
        ({"mesh": Mesh(dp=2, tp=2)}, [0, 0, 1, 1]),
        ({"mesh": Mesh(tp=2, dp=2)}, [0, 1, 0, 1]),
        ({"mesh": Mesh(dp=4, tp=1)}, [0, 1, 2, 3]),
        ({"mesh": Mesh(dp=1, tp=4)}, [0, 0, 0, 0]),
        ({"world_size": 4, "layout": "flat"}, [0, 1, 2, 3]),
        ({"world_size": 3, "layout": "flat"}, [0, 1, 2]),
    ],
)
def test_samples_follow_the_mesh_whatever_its_size(tmp_path, path, options, places):
    import_grid_with_samplers(tmp_path / "job", path)
    anyshard.reshard(path, tmp_path / "moved", fsync=False, **options)
    anyshard.export(tmp_path / "moved", tmp_path / "new", to="ruda")
    even, odd = (item_of(ruda("job-parts", 2) / f"rank-{n}/sampler.mpk") for n in range(2))
    left, world = [0] * even["scope_size"], max(places) + 1
    left[::2], left[1::2] = even["indices"], odd["indices"]
    for rank, place in enumerate(places):
        state = item_of(tmp_path / f"new/rank-{rank}/sampler.mpk")
        assert (state["rank"], state["world_size"]) == (place, world)
        assert state["indices"] == left[place::world]


def test_a_job_that_gains_partitions_shares_its_samples(tmp_path):
    grid = Mesh(dp=2, tp=2)
    cuts = {"*up.weight": grid.split("tp", 1), "*": anyshard.Layout(grid)}
    layout = {name: cut.flatten().pad(axis="dp").split("dp") for name, cut in cuts.items()}
    new = resized(ruda("job-parts"), tmp_path, mesh=grid, layout=layout)
    for rank in range(4):
        own = item_of(ruda("job-parts", 2) / f"rank-{rank // 2}/sampler.mpk")
        assert item_of(new / f"rank-{rank}/sampler.mpk") == own


def test_expert_owners_do_not_follow_to_another_mesh_of_their_size(tmp_path, path):
    grid, known = Mesh(dp=2, tp=2), rust.facts("ruda", "fsdp-experts")["parameters"]
    experts = [text for text, each in known.items() if each["names"][0].startswith("experts.")]
    layout = dict.fromkeys(experts, grid.split("tp", 0))
    imported(ruda("fsdp-experts"), path, mesh=grid, layout=layout)
    anyshard.reshard(path, tmp_path / "moved", mesh=Mesh(dp=4, tp=1), fsync=False)
    with refused("resize_refused", "expert owners"):
        anyshard.export(tmp_path / "moved", tmp_path / "new", to="ruda")


def test_ranks_that_hold_one_partition_share_the_samples(tmp_path, path):
    import_grid_with_samplers(tmp_path / "job", path)
    anyshard.reshard(path, tmp_path / "moved", mesh=Mesh(dp=5, tp=2))
    anyshard.export(tmp_path / "moved", tmp_path / "new", to="ruda")
    for rank in range(10):
        own = item_of(ruda("job-training-record", 5) / f"rank-{rank // 2}/training.mpk")
        assert item_of(tmp_path / f"new/rank-{rank}/sampler.mpk") == own[6][1]


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        ("job-group-training-record", {}, ["ruda/rank-*/training.mpk/user.1", "does not know"]),
        ("zero2", {}, ["ruda/rank-*/optimizer.mpk", "Zero2Record"]),
        ("single-lbfgs", {}, ["ruda/optimizer.mpk", "L-BFGS"]),
        ("weights-quantized", {}, ["ruda/model.mpk", "quantized"]),
        ("ddp-window", {}, ["gradient/", "unreduced"]),
        ("single-training-record", {}, ["gradient/", "unreduced"]),
        ("tp-muon", {"world_size": 8}, ["down.local.weight", "empty piece"]),
    ],
)
def test_a_part_that_cannot_follow_is_refused_by_name(tmp_path, case, options, words):
    with refused("resize_refused", *words):
        resized(ruda(case), tmp_path, **{"world_size": 2} | options)
    assert not (tmp_path / "new").exists()


def test_such_a_part_can_be_left_out_as_the_refusal_says(tmp_path, path, cli):
    assert "carries them as bytes" in said(imported, ruda("job-group-training-record"), path)
    anyshard.reshard(path, tmp_path / "two", world_size=2)
    command = ["export", tmp_path / "two", tmp_path / "new", "--to", "ruda"]
    name = cli(*command, status=2).output.split("--exclude '")[1].split("'")[0]
    assert "left out" in cli(*command, "--exclude", name).output
    *_, scheduler, _, [[contract, _], user] = item_of(tmp_path / "new/rank-1/training.mpk")
    assert scheduler == {"schedulers": [{"Linear": 3}, {"Cosine": 1}]}
    assert (contract["placement"][0][2:4], user) == ([1, 2], None)


def test_what_all_ranks_agree_on_follows_whatever_it_is(tmp_path):
    job = rust.copied("ruda", "job-group-training-record", tmp_path / "job")
    user = {"epoch": 3, "seen": {7: "an integer key"}}
    each_rank(job, "training.mpk", lambda item: item[6].__setitem__(1, user))
    new = resized(job, tmp_path, world_size=5)
    assert item_of(new / "rank-4/training.mpk")[6][1] == user


def test_known_records_are_lifted_out_of_an_applications_own(tmp_path):
    def bundled(source, job):
        for folder in source.iterdir():
            parts = {file.stem: item_of(file) for file in folder.iterdir()}
            item = {"step": 9, "nets": [parts["model"]], "rest": [parts["optimizer"], "note"]}
            (file := job / f"state_{folder.name[-1]}.mpk").parent.mkdir(exist_ok=True)
            shutil.copy(folder / "model.mpk", file)
            rust.write_item(file, item)
        return job

    new = resized(bundled(ruda("fsdp-adam"), tmp_path / "job"), tmp_path, world_size=2)
    assert records_in(new) == records_in(bundled(ruda("fsdp-adam", 2), tmp_path / "expected"))


def test_a_plain_job_stays_plain(tmp_path):
    new = resized(ruda("single-adamw"), tmp_path, world_size=2)
    assert records_in(new / "rank-1") == records_in(ruda("single-adamw"))


def test_the_flat_layout_shards_a_plain_job(tmp_path, cli):
    """No file says that `position` is frozen, and that `unused` only had no gradient."""
    cli("import", ruda("single-adamw"), tmp_path / "ckpt")
    cli("reshard", tmp_path / "ckpt", tmp_path / "two", "--world-size", 2, "--layout", "flat")
    export = ["export", tmp_path / "two", tmp_path / "new", "--to", "ruda", "--overwrite"]
    assert all(word in cli(*export).output for word in ("'position'", "'unused'", "--frozen"))
    entries = item_of(tmp_path / "new/rank-0/model.mpk")[1]
    assert [entry[1] for entry in entries if not entry[5]] == [[2, 5], [2]]
    assert "matches no parameter" in cli(*export, "--frozen", "pos", status=2).output
    assert "warning" not in cli(*export, "--frozen", "position").output
    assert records_in(tmp_path / "new") == records_in(ruda("single-adamw", 2))
    assert json.loads((tmp_path / "new/names.json").read_text())[UP] == ["blocks.0.up.weight"]


@pytest.mark.parametrize(
    ("case", "words"), [("single-lion", "Lion"), ("single-training-record", "no sharded form")]
)
def test_what_has_no_sharded_form_is_refused(tmp_path, case, words):
    with refused("invalid_argument", words):
        resized(ruda(case), tmp_path, world_size=2, layout="flat")


@pytest.mark.parametrize("case", ["ddp", "ddp-own-ids"])
def test_copies_are_one_model_on_any_ranks(tmp_path, case):
    new = resized(ruda(case), tmp_path, world_size=5)
    assert not any("@" in name for name in anyshard.open(tmp_path / "imported").tensors)
    assert records_in(new / "rank-4") == records_in(ruda(case) / "rank-0")


def test_copies_of_a_sharded_group_follow_their_mesh(tmp_path):
    new = resized(ruda("fsdp-replicated"), tmp_path, mesh=Mesh(dp=3, replica=2))
    assert records_in(new / "rank-4") == records_in(new / "rank-5")
    assert item_of(new / "rank-5/model.mpk")[1][0][2:4] == [2, 3]
    assert anyshard.diff(new, ruda("fsdp-replicated"), tensors_only=True) == []


def test_zero1_deals_its_states_in_turn(tmp_path):
    new = resized(ruda("zero1"), tmp_path, world_size=4, rebalance=True)
    before = [item_of(ruda("zero1") / f"rank-{rank}/optimizer.mpk") for rank in range(3)]
    states = {key: state for item in before for key, state in item[5].items()}
    after = [item_of(new / f"rank-{rank}/optimizer.mpk") for rank in range(4)]
    assert after[3][:5] == [1, 3, 4, [0, 1, 2, 3, 0, 1], before[0][4]]
    assert after[0][5] == {key: states[key] for key in ("m030d8inq97ug", DOWN)}
    assert {key: state for item in after for key, state in item[5].items()} == states


@pytest.mark.parametrize("case", ["tp-muon", "tp-muon-master"])
@pytest.mark.parametrize(("between", "lengths"), [(1, [7]), (2, [4, 3]), (5, [2, 2, 1, 1, 1])])
def test_muons_rows_and_columns_are_cut_anew(tmp_path, case, between, lengths):
    middle = resized(ruda(case), tmp_path / "first", world_size=between)
    cuts = [row[3] for row in item_of(middle / "rank-0/optimizer.mpk")[3]]
    assert cuts == [{"axis": 0, "lengths": lengths}, {"axis": 1, "lengths": lengths}]
    assert records_in(resized(middle, tmp_path / "second", world_size=3)) == records_in(ruda(case))


def test_muons_unequal_cuts_are_kept_until_a_rule_replaces_them(tmp_path):
    unequal = {
        "down.*": Mesh(dp=2).split("dp", 0, [1, 6]),
        "up.*": Mesh(dp=2).split("dp", 1, [5, 2]),
    }
    middle = resized(ruda("tp-muon"), tmp_path / "first", layout=unequal)
    assert item_of(middle / "rank-1/optimizer.mpk")[3][0][3]["lengths"] == [1, 6]
    with refused("resize_refused", "split_rule"):
        resized(middle, tmp_path / "second", world_size=3)
    new = resized(middle, tmp_path / "third", world_size=3, split_rule="balanced")
    assert records_in(new) == records_in(ruda("tp-muon"))


def test_what_muon_would_refuse_is_not_exported(tmp_path):
    with refused("invalid_argument", "rows or columns", "layout='fsdp2'"):
        resized(ruda("tp-muon"), tmp_path, layout="flat")
    with refused("invalid_argument", "needs a matrix"):
        anyshard.export(ruda("fsdp-muon"), tmp_path / "new", to="ruda", select="qm3ebfk4ktu90")


def test_whole_muon_is_on_every_rank(tmp_path):
    new = resized(ruda("single-muon"), tmp_path, world_size=2, layout="flat")
    assert records_in(new / "rank-1") == records_in(ruda("single-muon"))


@pytest.mark.parametrize("case", ["tp-muon", "fsdp-muon", "zero1", "ddp-window", "fsdp-replicated"])
def test_state_comes_back_without_its_model(tmp_path, path, case):
    job = rust.copied("ruda", case, tmp_path / "job")
    for file in job.glob("*/model.mpk"):
        file.unlink()
    imported(job, path)
    anyshard.export(path, tmp_path / "new", to="ruda")
    assert records_in(tmp_path / "new") == records_in(job)


def test_a_delta_beside_its_base_stays_merged(tmp_path):
    new = resized(ruda("delta-beside-base"), tmp_path, world_size=2)
    theirs = ruda("delta-beside-base", 2) / "rank-1"
    entries = item_of(theirs / "model.mpk")[1] + item_of(theirs / "delta.mpk")[3][1]
    assert [file.name for file in (new / "rank-1").iterdir()] == ["model.mpk"]
    assert item_of(new / "rank-1/model.mpk")[1] == [*{e[6]["id"]: e for e in entries}.values()]


def test_a_delta_alone_needs_every_signature(tmp_path, path):
    name = min(imported(ruda("packed-delta"), path).tensors)
    with refused("invalid_argument", "delta needs", name):
        anyshard.export(path, tmp_path / "new", to="ruda", exclude=name)


def test_unreduced_gradients_keep_every_addend(path):
    ckpt, expected = imported(ruda("ddp-window"), path), rust.expected("ruda", "ddp-window")
    total = sum(expected[f"grad:{UP}:rank-{rank}"] for rank in range(3))
    assert_same(ckpt.read("gradient/blocks.0.up.weight", reduce=True), total)
    assert Accumulation.from_values(ckpt.rank_values(1, 3)).weight == 2.5


def test_half_precision_gets_a_warning(path):
    assert "half precision" in said(imported, ruda("recorder-half"), path)


def test_a_field_that_no_optimizer_of_ruda_has_is_kept(tmp_path, path):
    def extend(states):
        inner = states[UP]["V1"]["Rank2"]
        inner["slow"] = inner["momentum"]["moment_2"]

    job = rust.copied("ruda", "single-adamw", tmp_path / "job")
    edit_record(job / "optimizer.mpk", extend)
    assert list(imported(job, path).slots("blocks.0.up.weight")) == [
        "exp_avg",
        "exp_avg_sq",
        "slow",
    ]
    anyshard.export(path, tmp_path / "new", to="ruda")
    assert records_in(tmp_path / "new") == records_in(job)


@pytest.mark.parametrize("to", ["huggingface", "dcp", "boostr-consolidated", "zarr"])
def test_linear_weights_do_not_leave_unremarked(tmp_path, to):
    assert "[input, output]" in said(anyshard.export, ruda("single-adamw"), tmp_path / "new", to=to)


def test_nor_do_they_enter_unremarked(tmp_path):
    source = rust.saved("boostr", "0.10.0-plain")
    assert "[input, output]" in said(anyshard.export, source, tmp_path / "new", to="ruda")
