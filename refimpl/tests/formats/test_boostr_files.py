"""Files that boostr wrote: each imports to the job's live values, and resumes on other ranks."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyshard
from support import rust
from support.foreign import FIXTURES, imported, read_safetensors
from support.helpers import assert_same, refused
from support.rust import boostr_files, read_record, said

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CASES = [each for each in rust.cases("boostr") if each != "0.10.0-stale-copies"]
ZERO1, ZERO3 = "0.10.0-zero1", "0.10.0-zero3"


def boostr(case, ranks=None):
    return rust.saved("boostr", case, ranks)


def order_of(case):
    return rust.facts("boostr", case)["parameter_order"]


def assert_same_ranks(ours, theirs, but=""):
    """boostr's own count is a float64, from which it cannot resume."""
    wanted = {k: v for k, v in boostr_files(theirs).items() if not (but and k.startswith(but))}
    for tensors in wanted.values():
        if "__step" in tensors:
            count = np.frombuffer(tensors["__step"][2], "f8").astype("i8")
            tensors["__step"] = "int64", (1,), count.tobytes()
    assert boostr_files(ours) == wanted
    metas = [
        [json.loads(f.read_text()) for f in x.glob("sharding_meta.json")] for x in (ours, theirs)
    ]
    for mine, own in zip(*metas, strict=True):
        first = own.get("shards", [own])[0]
        assert (mine["strategy"], mine["world_size"]) == (first["strategy"], own["world_size"])
        assert mine["split_dims"].items() >= first["split_dims"].items()


@pytest.mark.parametrize("case", CASES)
def test_a_job_imports_to_its_live_values(path, case):
    ckpt, expected = imported(boostr(case), path), rust.expected("boostr", case)
    for key, value in expected.items():
        _, name, *slot = key.split(":")
        name = anyshard.slot_name(name, slot[0].replace("master", "fp32_master")) if slot else name
        assert_same(ckpt.read(name), value)
    assert len(ckpt.tensors) == len(expected)
    counted = {key.split(":")[1] for key in expected if key.endswith(":exp_avg")}
    state = ckpt.optimizers["optimizer"].state if ckpt.optimizers else {}
    assert state == {
        name: {"step": rust.facts("boostr", case)["optimizer_step"]} for name in counted
    }


@pytest.mark.parametrize("case", [each for each in CASES if "lora" not in each])
def test_what_went_in_comes_back(tmp_path, path, case):
    imported(boostr(case), path)
    words = said(anyshard.export, path, tmp_path / "new", to="boostr")
    assert_same_ranks(tmp_path / "new", boostr(case), but="rank_3" * ("stale" in case))
    assert bool(words) == case.endswith(("uneven", "dtypes")), words


@pytest.mark.parametrize(("case", "ranks"), rust.resizes("boostr"))
def test_a_resized_job_is_what_boostr_writes(tmp_path, case, ranks):
    is_zero = "Zero" in str(rust.facts("boostr", case)["strategy"])
    options = {"world_size": ranks} | ({"order": order_of(case)} if is_zero else {})
    words = said(rust.resized, boostr(case), tmp_path, "boostr", **options)
    assert_same_ranks(tmp_path / "new", boostr(case, ranks))
    assert "order" not in words
    assert anyshard.diff(tmp_path / "imported", tmp_path / "moved") == []


@pytest.mark.parametrize("between", [1, 5, 12])
@pytest.mark.parametrize("case", [ZERO1, ZERO3, "0.10.0-tp"])
def test_any_number_of_ranks_is_on_the_way_to_boostrs_own(tmp_path, case, between):
    options = {} if "tp" in case else {"order": order_of(case)}
    middle = rust.resized(boostr(case), tmp_path / "1", "boostr", world_size=between, **options)
    new = rust.resized(middle, tmp_path / "2", "boostr", world_size=2, **options)
    assert_same_ranks(new, boostr(case, 2))


@pytest.mark.parametrize(
    "spell", ["\n".join, json.dumps, lambda names: "\r\n".join(names) + "\n\n"]
)
def test_the_order_comes_from_a_file(tmp_path, cli, spell):
    (tmp_path / "order").write_text(spell(order_of(ZERO3)), encoding="utf-8-sig")
    cli("import", boostr(ZERO3), tmp_path / "ckpt")
    reshard = ["reshard", tmp_path / "ckpt", tmp_path / "two", "--world-size", 2]
    assert "--order" in cli(*reshard, status=2).output
    cli(*reshard, "--order", tmp_path / "order")
    assert (
        "warning" not in cli("export", tmp_path / "two", tmp_path / "new", "--to", "boostr").output
    )
    assert_same_ranks(tmp_path / "new", boostr(ZERO3, 2))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (sorted, "contradicts"),
        (lambda names: [name for name in names if name != "pos"], "frozen ones too"),
        (lambda names: names[:-1], "lacks"),
        (lambda names: [*names, names[0]], "twice"),
        (set, "takes a list"),
        (lambda names: [1, 2], "takes a list"),
    ],
)
def test_a_wrong_order_is_refused(tmp_path, path, change, words):
    imported(boostr(ZERO1), path)
    with refused("invalid_argument", "order=", words):
        anyshard.reshard(path, tmp_path / "two", world_size=2, order=change(order_of(ZERO1)))
    assert not (tmp_path / "two").exists()


def test_one_rank_cannot_contradict_an_order_but_a_gap_is_named(tmp_path, path):
    imported(boostr("0.10.0-one-rank"), path)
    order = [name.replace("pos", "position") for name in order_of("0.10.0-one-rank")]
    words = said(anyshard.reshard, path, tmp_path / "two", world_size=2, order=order)
    assert "lacks 'pos'" in words and "has 'position'" in words


@pytest.mark.parametrize(
    ("case", "sizes"), [(ZERO1, [2]), (ZERO3, [2, 3]), ("0.10.0-one-rank", [2])]
)
def test_a_guess_at_the_owners_is_named_and_can_be_mended(tmp_path, path, cli, case, sizes):
    imported(boostr(case), path)
    for size in sizes:
        anyshard.reshard(path, path, world_size=size, rebalance=True, overwrite=True)
    assert "--order" in cli("export", path, tmp_path / "guessed", "--to", "boostr").output
    anyshard.reshard(path, path, world_size=2, order=order_of(case), overwrite=True)
    anyshard.export(path, tmp_path / "new", to="boostr")
    assert_same_ranks(tmp_path / "new", boostr(case, 2))


def test_an_order_deals_what_a_rule_gives_an_owner(tmp_path):
    layout = {"*": anyshard.Mesh(dp=2).own("dp", 0)}
    rust.resized(boostr("0.10.0-plain"), tmp_path, "boostr", layout=layout, order=order_of(ZERO3))
    assert_same_ranks(tmp_path / "new", boostr(ZERO3, 2))


def test_unequal_tensor_parallel_pieces_get_a_warning(tmp_path):
    assert "divides" in said(rust.resized, boostr("0.1.0-tp"), tmp_path, "boostr", world_size=5)


@pytest.mark.parametrize(
    ("source", "step"),
    [
        *(
            (FIXTURES / name, 3)
            for name in ("dcp-fsdp2", "megatron-torch-dist", "orbax-ocdbt-bf16")
        ),
        *((FIXTURES / name, 3) for name in ("deepspeed-zero2-bf16", "deepspeed-zero1-fp32")),
        (FIXTURES / "orbax-zarr3", 2),
        *(
            (rust.unpacked("ruda") / name, 2)
            for name in ("job-training-record", "fsdp-master-adamw")
        ),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_adamw_of_another_framework_has_only_what_boostr_loads(tmp_path, path, source, step):
    ckpt = imported(source / "checkpoint", path)
    written = anyshard.export(path, tmp_path / "new", to="boostr-consolidated")
    model, state = (
        read_safetensors(tmp_path / f"new/{x}.safetensors") for x in ("model", "optimizer")
    )
    assert_same(state.pop("__step"), np.array([step]))
    assert json.loads((tmp_path / "new/training_state.json").read_text())["step"] == step
    wanted = {}
    for name, weight in model.items():
        for slot, info in ckpt.slots(name).items() if ckpt.tensors[name].name == name else ():
            if slot != "fp32_master" or weight.dtype != "float32":
                wanted[f"{name}.{slot.removeprefix('fp32_')}"] = ckpt.read(info.name).astype("f4")
    assert state.keys() == wanted.keys() != set()
    for key, array in wanted.items():
        assert_same(state[key], array)
    assert len(written) == len(state) + len({ckpt.tensors[name].name for name in model})


def test_adagrad_takes_boostrs_name_and_no_count(tmp_path):
    anyshard.export(rust.saved("ruda", "fsdp-adagrad"), tmp_path / "new", to="boostr-consolidated")
    keys = read_safetensors(tmp_path / "new/optimizer.safetensors")
    assert {key.rpartition(".")[2] for key in keys} == {"sum_sq"}


def test_boostrs_adamw_goes_to_ruda(tmp_path):
    case = "0.10.0-zero2-bf16"
    new = rust.resized(boostr(case), tmp_path, "ruda", world_size=1, layout="flat")
    states = read_record(new / "rank-0/optimizer.mpk")["item"][2]
    names, expected = json.loads((new / "names.json").read_text()), rust.expected("boostr", case)
    assert len(states) == 9
    for key, (master, inner) in states.items():
        prefix, moments = f"optim:{names[key][0]}:", inner["momentum"]
        assert master["bytes"] == expected[prefix + "master"].tobytes()
        assert moments["moment_2"]["bytes"] == expected[prefix + "exp_avg_sq"].tobytes()
        assert moments["time"] == 3


def test_a_selection_keeps_the_count(tmp_path):
    anyshard.export(boostr(ZERO1), tmp_path / "new", to="boostr-consolidated", select="head.*")
    state = read_safetensors(tmp_path / "new/optimizer.safetensors")
    assert state.keys() == {"__step", "head.weight.exp_avg", "head.weight.exp_avg_sq"}


def test_counts_that_differ_by_parameter_get_a_warning(tmp_path, path):
    one = np.ones(1, "f4")
    state = {
        f"{n}.{x}": anyshard.Shard(one, parameter=n, slot=x) for n in "ab" for x in ("exp_avg",)
    }
    counts = anyshard.Optimizer(state={"a": {"step": 4}, "b": {"step": 9}})
    anyshard.save(path, {"a": one, "b": one.copy(), **state}, optimizers=counts)
    assert "4, 9 steps" in said(anyshard.export, path, tmp_path / "new", to="boostr")
    assert read_safetensors(tmp_path / "new/optimizer.safetensors")["__step"] == 9


def test_a_count_with_no_moments_yet_comes_back_as_an_integer(tmp_path):
    job = rust.copied("boostr", "0.10.0-plain", tmp_path / "job")
    save_file({"__step": np.zeros(1)}, job / "optimizer.safetensors")
    anyshard.export(job, tmp_path / "new", to="boostr")
    assert_same_ranks(tmp_path / "new", job)


@pytest.mark.parametrize("case", rust.cases("first-imports/boostr"))
def test_an_import_of_the_first_release_exports_as_boostr_loads_it(tmp_path, case):
    frozen = rust.unpacked("first-imports/boostr") / case
    anyshard.export(frozen / "checkpoint", tmp_path / "new", to="boostr")
    assert_same_ranks(tmp_path / "new", frozen / "export")
