"""StorageWriter and StorageReader, behind the real dcp.save, dcp.async_save and dcp.load."""

import dataclasses
import enum
import io
import os
import signal
import subprocess
import sys
import warnings
from collections import Counter

import numpy as np
import pytest

import anyshard
from support.helpers import assert_same

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed._shard.sharded_tensor import Shard as LocalShard  # noqa: E402
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards  # noqa: E402
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner  # noqa: E402
from torch.distributed.checkpoint.state_dict import (  # noqa: E402
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor  # noqa: E402
from torch.distributed.tensor.placement_types import _StridedShard  # noqa: E402

import anyshard.torch  # noqa: E402
from anyshard.torch import StorageReader, StorageWriter  # noqa: E402
from support.torch_ranks import (  # noqa: E402
    assert_equal,
    layers,
    needs_torch,
    on_ranks,
    state_by_name,
    take_steps,
)

pytestmark = [
    pytest.mark.integration,
    needs_torch("2.9"),
    pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:.*only numbers its"),
]


class AppState:
    """As in DCP's tutorial."""

    def __init__(self, model, optimizer, flat=False):
        self.model, self.optimizer = model, optimizer
        self.options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        given = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **given, options=self.options)


def job(seed, steps=0, sharded=False, lr=0.01):
    model = layers(seed)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases, "lr": 2 * lr}], lr=lr)
    take_steps(model, optimizer, steps)
    return model, optimizer


def save(state, path, **options):
    dcp.save(state, storage_writer=StorageWriter(path, **options))


def load(state, path, planner=None, **options):
    dcp.load(state, storage_reader=StorageReader(path, **options), planner=planner)
    return state


def failure(call, *arguments, **options):
    """What DCP has wrapped."""
    with pytest.raises(dcp.CheckpointException) as caught:
        call(*arguments, **options)
    return next(iter(caught.value.failures.values()))[0]


def test_dcp_is_imported_only_for_the_plug_in():
    code = "import sys, anyshard.torch; assert 'torch.distributed.checkpoint' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


STATES = {
    "AppState": lambda model, optimizer: {"app": AppState(model, optimizer)},
    "flat": lambda model, optimizer: {"app": AppState(model, optimizer, flat=True)},
    "numbered": lambda model, optimizer: {"model": model, "optimizer": optimizer},
    "top level": lambda model, optimizer: {**model.state_dict(), "optim": optimizer},
}


@pytest.mark.parametrize("style", STATES)
def test_it_writes_what_an_import_would(tmp_path, style):
    trained = job(0, steps=2)
    save(STATES[style](*trained), tmp_path / "ours")
    dcp.save(STATES[style](*trained), checkpoint_id=tmp_path / "stock")
    anyshard.import_checkpoint(tmp_path / "stock", tmp_path / "imported")
    anyshard.verify(tmp_path / "ours")
    assert not anyshard.diff(tmp_path / "ours", tmp_path / "imported")
    slots = {(i.parameter, i.slot) for i in anyshard.open(tmp_path / "ours").tensors.values()}
    assert ("1.bias", "exp_avg_sq") in slots

    for folder, options in (("ours", {}), ("imported", {}), ("stock", {"format": "auto"})):
        fresh = job(1, steps=1, lr=0.5)
        load(STATES[style](*fresh), tmp_path / folder, **options)
        assert_equal(state_by_name(*fresh), state_by_name(*trained))
    if style in ("AppState", "flat"):
        anyshard.torch.load(tmp_path / "ours", STATES[style](*(fresh := job(1, lr=0.5))))
        assert_equal(state_by_name(*fresh), state_by_name(*trained))
    model, optimizer = job(1, lr=0.5)
    anyshard.torch.load(tmp_path / "ours", {"model": model, "optimizer": optimizer})
    assert_equal(state_by_name(model, optimizer), state_by_name(*trained))


@pytest.mark.parametrize("flat", [False, True])
def test_it_reads_a_save_of_anyshard_torch(path, flat):
    def whole_job(seed, steps):
        model, optimizer = job(seed, steps, lr=0.01 + seed)
        model[1].weight = model[0].weight
        model.append(torch.nn.BatchNorm1d(5))
        optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.01 + seed)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        take_steps(model, optimizer, steps)
        rest = {"best": torch.tensor(0.5 + seed), "pairs": [{"a": seed}], "seen": {seed}}
        return model, optimizer, {"scheduler": scheduler, **rest}

    model, optimizer, rest = whole_job(0, 2)
    rest["scheduler"].step()
    state = {"model": model, "optimizer": optimizer, "own": anyshard.torch.PerRank(7), **rest}
    anyshard.torch.save(path, state)

    *fresh, others = whole_job(1, 1)
    state = {"app": AppState(*fresh, flat), "own": 0, **others}
    assert "Missing key in checkpoint state_dict: app.model" in str(failure(load, state, path))
    load(state, path, model_key="app.model", optimizer_key="app.optim")
    assert_equal(state_by_name(*fresh), state_by_name(model, optimizer))
    assert_equal(fresh[0].state_dict(), model.state_dict())
    assert_equal(state["scheduler"].state_dict(), rest.pop("scheduler").state_dict())
    assert_equal({key: state[key] for key in (*rest, "own")}, rest | {"own": 7})


def test_an_optimizer_that_numbers_its_parameters(path):
    model, optimizer = job(0, steps=2)
    anyshard.torch.save(path, {"model": model, "optimizer": optimizer})
    fresh = job(1, steps=1, lr=0.5)
    load(STATES["numbered"](*fresh), path)
    assert_equal(state_by_name(*fresh), state_by_name(model, optimizer))

    fewer = torch.optim.AdamW(optimizer.param_groups[0]["params"])
    assert "not the saved ones" in str(failure(load, {"optimizer": fewer}, path))


class Phase(enum.Enum):
    WARM, HOT = "warm", "hot"


@dataclasses.dataclass
class Progress:
    epoch: int
    phase: Phase


def objects(n):
    return {
        "model": {"w": torch.full((2, 3), float(n)).t(), "_extra_state": {"scale": n}},
        "w": torch.tensor([n], dtype=torch.bfloat16),
        "mixed": [torch.tensor(n), "text" * n, {"deep": (n, torch.ones(2) * n)}],
        "counts": Counter({30: n}),
        "small": [None, b"\0" * n, 2**70 * n],
        "empty": torch.zeros(0, 3),
    }


def test_objects_become_values(tmp_path):
    own = {"progress": Progress(1, Phase.HOT), "seen": {3}, "dtypes": (torch.half, "torch.half")}
    error = failure(save, objects(1) | own, tmp_path / "ours")
    assert (error.tensor, "add_safe_globals" in error.cause) == ("progress", True)
    with torch.serialization.safe_globals([Progress, Phase]):
        extra = {"array": np.arange(3), "file": io.BytesIO(b"abc")}
        save(objects(1) | own | extra, tmp_path / "ours")
        loaded = load(objects(0) | dict.fromkeys(own | extra), tmp_path / "ours")
    assert_same(loaded.pop("array"), extra["array"])
    assert loaded.pop("file").getvalue() == b"abc"
    assert_equal(loaded, objects(1) | own)

    state = {"progress": Progress(0, Phase.WARM), "mixed": []}
    anyshard.torch.load(tmp_path / "ours", state)
    assert_equal(state, {"progress": own["progress"], "mixed": objects(1)["mixed"]})

    dcp.save(objects(1) | own, checkpoint_id=tmp_path / "stock")
    assert_equal(load(objects(0), tmp_path / "stock", format="auto"), objects(1))
    assert failure(load, own, tmp_path / "stock", format="auto").tensor == "progress"


def test_a_load_needs_no_template(path):
    model, optimizer = job(0, steps=2)
    state = {**model.state_dict(), "optim": AppState(model, optimizer).state_dict()["optim"]}
    save(state, path)
    loaded = {}
    dcp.load_state_dict.__wrapped__(
        loaded, StorageReader(path), no_dist=True, planner=_EmptyStateDictLoadPlanner()
    )
    assert_equal(loaded, state)


def test_a_planner_that_stages_each_tensor(path):
    class Doubling(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            self.target = super().resolve_tensor(item)
            return torch.empty_like(self.target)

        def commit_tensor(self, item, tensor):
            self.target.copy_(2 * tensor)

    save({"a": torch.ones(2), "b": torch.ones(3)}, path)
    state = load({"a": torch.zeros(2), "b": torch.zeros(3).double()}, path, Doubling())
    assert_equal(state, {"a": torch.full((2,), 2.0), "b": torch.full((3,), 2.0).double()})


def test_refusals(path):
    state = {"w": torch.ones(4096)}
    error = failure(save, state | {"loader": {"lock": object()}}, path)
    assert (error.tensor, os.path.exists(path)) == ("loader.lock", False)
    writer, planner = StorageWriter(path), dcp.DefaultSavePlanner(enable_plan_caching=True)
    assert "caching" in str(failure(dcp.save, state, storage_writer=writer, planner=planner))
    assert str(path) in str(failure(load, state, path))
    with pytest.raises(anyshard.Error, match="use_collectives"):
        dcp.save(state, storage_writer=writer, use_collectives=False)
    with pytest.raises(TypeError, match="thread_count"):
        StorageWriter(path, thread_count=2)

    save({"w": torch.zeros(4096)}, path)
    assert failure(save, state, path).code == "exists"
    save(state, path, overwrite=True)
    (chunk,) = path.glob("*/rank-*/parameter*/c.0")
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    error = failure(load, state, path)
    assert (error.code, error.tensor) == ("corrupt", "w")


def train(rank, folder):
    """Returns the state at step 2, and at step 4."""
    model, optimizer = job(0, steps=2, sharded=True)
    state = {"app": AppState(model, optimizer), "loader": {f"rank_{rank}": {"at": 10 + rank}}}
    halfway = state_by_name(model, optimizer)
    save(state | {"large": os.urandom(9 * 2**20) if rank else b""}, folder / "sync")
    pending = dcp.async_save(
        state, storage_writer=StorageWriter(folder / "thread"), process_group=dist.new_group()
    )
    take_steps(model, optimizer)
    pending.result()
    return halfway, state_by_name(model, optimizer)


def resume(rank, folder, saved_ranks):
    results = []
    for name in ("sync", "thread", "resharded"):
        model, optimizer = job(1, sharded=True, lr=0.5)
        loader = {f"rank_{rank % saved_ranks}": {"at": 0}}
        load({"app": AppState(model, optimizer), "loader": loader}, folder / name)
        assert list(loader.values()) == [{"at": 10 + rank % saved_ranks}]
        halfway = state_by_name(model, optimizer)
        take_steps(model, optimizer)
        results.append((halfway, state_by_name(model, optimizer)))
    return results


def test_a_job_resumes_on_any_number_of_ranks(tmp_path):
    halfway, end = on_ranks(2, train, tmp_path, tcp=True)[0]
    saved = anyshard.open(tmp_path / "sync")
    assert saved.tensors["0.weight"].layout == anyshard.Mesh(dp=2).split("dp")
    anyshard.reshard(tmp_path / "thread", tmp_path / "resharded", mesh=anyshard.Mesh(dp=4))
    assert_equal(on_ranks(2, resume, tmp_path, 2)[0], [(halfway, end)] * 3)
    assert_equal([each[0] for each in on_ranks(3, resume, tmp_path, 2)[0]], [halfway] * 3)


def in_a_process(rank, path):
    port = dist.distributed_c10d._get_default_store().underlying_store.port  # on loopback only
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), DCP_USE_PREFIX_STORE="1")
    sys.modules["multiprocessing"].current_process()._config["daemon"] = False  # It has a child.
    from torch.distributed.checkpoint import _async_process_executor as executor
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    model, optimizer = job(0, steps=2, sharded=True)
    expected, kind = state_by_name(model, optimizer), AsyncCheckpointerType.PROCESS
    try:
        state, writer = {"app": AppState(model, optimizer)}, StorageWriter(path)
        dcp.async_save(state, storage_writer=writer, async_checkpointer_type=kind).result()
    finally:
        executor._CHECKPOINT_PROCESS = None  # This ends the child.
    fresh = job(1, sharded=True)
    load({"app": AppState(*fresh)}, path)
    assert_equal(state_by_name(*fresh), expected)


def test_a_save_from_dcps_own_process(path):
    on_ranks(2, in_a_process, path, tcp=True)


def stage(rank, seed, steps):
    """Ranks 0 and 1 shard the first layer, and ranks 2 and 3 the second."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    model = layers(seed)
    model[1 - rank // 2] = torch.nn.Identity()
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01 + seed)
    take_steps(model, optimizer, steps)
    return model, optimizer


def stages_and_meshes(rank, folder):
    trained = stage(rank, 0, 2)
    for flat in (False, True):
        save({"app": AppState(*trained, flat)}, folder / f"flat={flat}")
        fresh = stage(rank, 1, 0)
        load({"app": AppState(*fresh, flat)}, folder / f"flat={flat}")
        assert_equal(state_by_name(*fresh), state_by_name(*trained))

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    values = torch.arange(40.0).reshape(8, 5)
    placements = {
        "hybrid": [Replicate(), Shard(1)],
        "both": [_StridedShard(0, split_factor=2), Shard(0)],
    }
    state = {key: distribute_tensor(values, mesh, each) for key, each in placements.items()}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        save(state | {"own": torch.full((2,), rank), "seed": rank}, folder / "meshes")
    assert rank or any("ranks differ in 'seed'" in str(each.message) for each in caught)
    strided = [Replicate(), _StridedShard(0, split_factor=2)]
    fused = DTensor.from_local(torch.zeros(4, 5), mesh, strided, shape=(8, 5), stride=(5, 1))
    loaded = load({"hybrid": torch.zeros_like(state["both"]), "both": fused}, folder / "meshes")
    assert_equal(loaded["hybrid"], values)
    assert_equal(fused.to_local(), values.reshape(2, 2, 2, 5)[:, rank % 2].reshape(4, 5))

    box = ShardMetadata([2 * rank, 0], [2, 5], f"rank:{rank}/cpu")
    boxes = init_from_local_shards([LocalShard(values[2 * rank : 2 * rank + 2].clone(), box)], 8, 5)
    save({"boxes": boxes, f"stage {rank // 2}": values + rank // 2}, folder / "boxes")
    loaded = load({"boxes": torch.zeros(8, 5), "stage 1": boxes}, folder / "boxes")
    assert_equal(loaded["boxes"], torch.arange(40.0).reshape(8, 5))
    assert_equal(boxes.local_tensor(), loaded["boxes"][2 * rank : 2 * rank + 2] + 1)

    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    writer = StorageWriter(folder / f"pair {rank // 2}")
    dcp.save({"app": AppState(*trained)}, storage_writer=writer, process_group=pair)

    error = failure(save, {"w": torch.ones(2), f"rank {rank}": rank < 3 or object()}, folder / "no")
    assert error.tensor == "rank 3"
    return state_by_name(*trained)


def test_pipeline_stages_and_meshes(tmp_path):
    first, _, second, _ = on_ranks(4, stages_and_meshes, tmp_path)
    for flat in (False, True):
        model = layers(1)
        optimizer = torch.optim.Adam(model.parameters())
        anyshard.torch.load(tmp_path / f"flat={flat}", {"model": model, "optimizer": optimizer})
        assert_equal(state_by_name(model, optimizer), first | second)
    assert_same(
        anyshard.open(tmp_path / "pair 1").read("1.bias"), second["1.bias"]["value"].numpy()
    )
    assert not (tmp_path / "no").exists()
    options = {"mesh": anyshard.Mesh(dp=3, tp=1), "rebalance": True, "overwrite": True}
    for name in ("flat=True", "meshes"):
        anyshard.reshard(tmp_path / name, tmp_path / "new", **options)
        assert not anyshard.diff(tmp_path / name, tmp_path / "new")
    assert_same(anyshard.open(tmp_path / "boxes").read("boxes").ravel(), np.arange(40, dtype="f4"))


def killed(rank, path):
    def die(done, total):
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)

    save({"app": AppState(*job(0, steps=1, sharded=True))}, path)
    state = {"app": AppState(*job(0, steps=2, sharded=True))}
    with pytest.raises((RuntimeError, dcp.CheckpointException)):
        save(state, path, overwrite=True, progress=die, timeout=1)


def test_a_kill_leaves_the_previous_checkpoint(path):
    on_ranks(2, killed, path, dead=[1])
    anyshard.verify(path)
    assert anyshard.open(path).optimizers["optimizer"].state["0.bias"] == {"step": 1}


def test_an_export_loads_with_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=16)
    model = transformers.GPT2LMHeadModel(config)
    config.save_pretrained(tmp_path / "config")
    save({"app": AppState(model, torch.optim.AdamW(model.parameters()))}, tmp_path / "saved")
    anyshard.export(
        tmp_path / "saved", tmp_path / "hf", to="huggingface", config=tmp_path / "config"
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert_equal(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("saved", "wanted"), [("model", ""), ("", "model"), ("net", ""), ("model", "model"), ("", "")]
)
def test_a_submodule_called_model_is_not_taken_for_the_model(path, saved, wanted):
    def under(key, outer, inner):
        weights = {"w": torch.full([2], outer), "model.w": torch.full([2], inner)}
        return {key: weights} if key else weights

    dcp.save(under(saved, 1.0, 2.0), storage_writer=StorageWriter(path))
    state, options = under(wanted, 0.0, 0.0), {}
    if saved != wanted:
        with pytest.raises(dcp.CheckpointException, match="pass model_key="):
            dcp.load(state, storage_reader=StorageReader(path))
        options = {"model_key": wanted}
    dcp.load(state, storage_reader=StorageReader(path, **options))
    assert_equal(state, under(wanted, 1.0, 2.0))
