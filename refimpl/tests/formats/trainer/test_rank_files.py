"""One file for each rank: verl's, a script's own, and DCP's with use_collectives=False."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

import anyshard
import anyshard.torch
from support import verl_jobs as verl
from support.foreign import as_numpy, imported
from support.helpers import assert_same, refused
from support.rust import said
from support.torch_ranks import assert_equal, on_ranks, state_by_name

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEP = "global_step_2"


def assert_holds(checkpoint, live, prefix="", optimizer="optimizer"):
    for name, each in live.items():
        assert_same(checkpoint.read(prefix + name), as_numpy(each["value"]))
        for slot, tensor in each["state"].items():
            if slot == "step":
                assert checkpoint.optimizers[optimizer].state[prefix + name] == {"step": 2}
            else:
                found = checkpoint.read(anyshard.slot_name(prefix + name, slot, optimizer))
                assert_same(found, as_numpy(tensor))


def save_in_each_way(rank, root):
    verl.train(*(critic := verl.job("fsdp2", seed=1)))
    verl.save(root / "verl" / STEP / "critic", *critic)
    parts, live = verl.job("fsdp2"), None
    for step in (2, 4):
        verl.train(*parts)
        live = live or state_by_name(*parts[:2])
        verl.save(root / f"verl/global_step_{step}/actor", *parts)
        model, optimizer = get_state_dict(*parts[:2])
        state = {"model": model, "optim": optimizer, "step": step, "loader": {"seen": rank}}
        dcp.save(state, checkpoint_id=root / f"dcp-{step}", use_collectives=False)
        (root / f"own-{step}").mkdir(exist_ok=True)
        torch.save(state, root / f"own-{step}/rank{rank}.pt")
    (root / "partial").mkdir(exist_ok=True)
    addend = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (3,)), [Partial()])
    torch.save({"w": addend}, root / f"partial/rank{rank}.pt")
    return live, state_by_name(*critic[:2]), state_by_name(*parts[:2])


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    live = on_ranks(3, save_in_each_way, root)[0]
    (root / "verl/latest_checkpointed_iteration.txt").write_text("2")
    torch.save({"_num_yielded": 2}, root / "verl" / STEP / "data.pt")
    return root, *live


@pytest.fixture
def root(saves, tmp_path):
    return shutil.copytree(saves[0], tmp_path / "copy")


def test_a_verl_run_has_its_actor_and_its_critic(saves, path, tmp_path):
    root, actor, critic, _ = saves
    assert_holds(checkpoint := imported(root / "verl", path), actor)
    assert_holds(checkpoint, critic, "critic.", "critic_optimizer")
    assert checkpoint.tensors["embed.weight"].aliases == ("head.weight",)
    assert checkpoint.tensors["embed.weight"].layout == anyshard.Mesh(dp=3).split("dp")
    values = checkpoint.values
    assert (values["step"], values["scheduler"]["last_epoch"]) == (2, 2)
    assert values["loader"] == {"_num_yielded": 2}
    written = anyshard.export(root / "verl", tmp_path / "w.safetensors", to="safetensors")
    assert {*written} == {*actor, "shift"}


def resumed(rank, source):
    model, optimizer, scheduler = parts = verl.job("fsdp2", seed=7)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    anyshard.torch.load(source, state | {"rng": anyshard.torch.RNG()})
    verl.train(*parts)
    return state_by_name(model, optimizer)


def test_a_job_resumes_from_verls_files(saves, path):
    imported(saves[0] / "verl", path)
    assert_equal(on_ranks(3, resumed, path)[0], saves[3])


@pytest.mark.parametrize("kind", ["dcp", "own"])
def test_ranks_that_saved_by_themselves(saves, path, kind):
    assert_holds(checkpoint := imported(saves[0] / f"{kind}-2", path), saves[1])
    assert checkpoint.values == {"step": 2}
    assert [checkpoint.rank_values(r, 3) for r in range(3)] == [
        {"loader": {"seen": rank}} for rank in range(3)
    ]


ACTOR = f"verl/{STEP}/actor"


@pytest.mark.parametrize(
    ("folder", "gone", "code", "words"),
    [
        (ACTOR, "model_*_2.pt", "missing_rank", "rank 2, of 3"),
        (ACTOR, "optim_*_0.pt", "missing_rank", "exclude='optimizer/*'"),
        (ACTOR, "extra_*_1.pt", "missing_rank", "rank 1, of 3"),
        (ACTOR, "model_*", "missing_object", "no model_world_size"),
        ("own-2", "rank1.pt", "missing_rank", "rank 1, of 3"),
        ("own-2", "rank2.pt", "invalid_source", "a file is missing"),
        ("dcp-2", "__2.metadata", "invalid_source", "no __2.metadata"),
        ("dcp-2", "__1_0.distcp", "missing_object", "__1_0.distcp"),
        ("dcp-2", "__0*", "missing_rank", "rank 0, of 3"),
        ("dcp-2", "__2*", "invalid_source", "a file is missing"),
    ],
)
def test_a_missing_file_is_refused(root, path, folder, gone, code, words):
    for file in (root / folder).glob(gone):
        file.unlink()
    with refused(code, words):
        imported(root / folder, path)


@pytest.mark.parametrize(
    ("source", "pattern", "folder"),
    [
        ("verl/global_step_4/actor", "optim_*_1.pt", ACTOR),
        ("verl/global_step_4/actor", "extra_*_1.pt", ACTOR),
        ("own-4", "rank1.pt", "own-2"),
        ("dcp-4", "__1*", "dcp-2"),
    ],
)
def test_a_rank_of_another_step_is_refused(root, path, source, pattern, folder):
    for file in (root / source).glob(pattern):
        shutil.copy(file, root / folder)
    with refused("invalid_source", "mixes two saves", "ranks 0 and 1"):
        imported(root / folder, path)


@pytest.mark.parametrize(
    ("folder", "name"),
    [(ACTOR, "model_world_size_3_rank_{}.pt"), ("own-2", "rank{}.pt"), ("dcp-2", "__{}.metadata")],
)
def test_another_ranks_file_is_refused(root, path, folder, name):
    shutil.copy(root / folder / name.format(0), root / folder / name.format(1))
    with refused("invalid_source", "another rank's", name.format(1)):
        imported(root / folder, path)


def test_what_is_not_a_whole_job_is_refused(root, path):
    with refused("unsupported_source", "one rank's shard", "import the folder"):
        imported(root / "own-2/rank0.pt", path)
    with refused("unsupported_source", "Partial"):
        imported(root / "partial", path)
    (root / ACTOR / "model_world_size_2_rank_0.pt").touch()
    with refused("invalid_source", "jobs with 2, 3 ranks"):
        imported(root / ACTOR, path)


def save_kinds(rank, root, kinds):
    return {kind: verl.saved(kind, root / kind) for kind in kinds}


@pytest.mark.integration
def test_meshes_of_two_axes(tmp_path):
    for kind, live in on_ranks(4, save_kinds, tmp_path, ["tp", "hsdp"])[0].items():
        assert_holds(imported(tmp_path / kind, tmp_path / f"{kind}-in"), live)


@pytest.mark.integration
def test_fsdp1_gives_its_weights_and_keeps_its_flat_state(tmp_path):
    kinds = ["fsdp1", "fsdp1-mesh", "fsdp1-flat"]
    for kind, live in on_ranks(3, save_kinds, tmp_path, kinds)[0].items():
        assert "flat state" in said(imported, tmp_path / kind, tmp_path / f"{kind}-in")
        checkpoint = anyshard.open(tmp_path / f"{kind}-in")
        for name, weight in live.items():
            assert_same(checkpoint.read(name), as_numpy(weight))
        file = tmp_path / kind / "optim_world_size_3_rank_1.pt"
        for number, state in torch.load(file)["state"].items():
            found = checkpoint.read(f"rank_1.optimizer.state.{number}.exp_avg")
            assert_same(found, as_numpy(state["exp_avg"]))
