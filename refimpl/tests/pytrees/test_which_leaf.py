"""A leaf that has moved gets its own data or none, and nothing that was saved goes unnoticed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import save_file

import anyshard
import anyshard.jax
import anyshard.torch
from anyshard._documents.tags import KEY_IMPLEMENTATION, LEAF, OTHER_LEAVES
from support.helpers import assert_same, refused
from support.jax_jobs import abstract, assert_same_tree

pytestmark = pytest.mark.integration


def full(number):
    return jnp.full(2, number, jnp.float32)


def numbered(tree):
    """No two of its arrays are equal."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        jax.random.key(n) if x.dtype == jax.random.key(0).dtype else jnp.full(x.shape, n, x.dtype)
        for n, x in enumerate(leaves, 1)
    )


def trained(*layers):
    optimizer = torch.optim.Adam([each for layer in layers for each in layer.parameters()])
    sum(layer(torch.rand(2)).sum() for layer in layers).backward()
    return optimizer


def like_linear():
    parameters = {"weight": jnp.zeros((2, 2)), "bias": full(0)}
    return {"params": parameters, "opt_state": optax.adam(lambda _: 1).init(parameters)}


def test_each_of_pytorchs_models_gets_its_own_weights_and_optimizer(path):
    models = {key: torch.nn.Linear(2, 2) for key in ("model", "critic", "ema")}
    optimizers = {key: trained(models[key]) for key in ("model", "critic")}
    for key in ("model", "critic", "critic"):
        optimizers[key].step()
    anyshard.torch.save(path, models | {f"{key}_adam": own for key, own in optimizers.items()})

    for key, steps in (("model", 1), ("critic", 2)):
        loaded, bias = anyshard.jax.load(path, {key: like_linear()})[key], models[key].bias
        assert_same(np.asarray(loaded["params"]["bias"]), bias.detach().numpy())
        adam, schedule = loaded["opt_state"]
        assert_same(np.asarray(adam.mu["bias"]), optimizers[key].state[bias]["exp_avg"].numpy())
        assert adam.count == schedule.count == steps
    average = anyshard.jax.load(path, {"ema": {"params": like_linear()["params"]}})["ema"]
    assert_same(np.asarray(average["params"]["bias"]), models["ema"].bias.detach().numpy())


def test_a_second_model_in_a_pickle_is_not_the_first(tmp_path):
    saved = {key: torch.nn.Linear(2, 2).state_dict() for key in ("model", "teacher")}
    torch.save(saved, file := tmp_path / "both.pt")
    like = {"teacher": {"params": like_linear()["params"]}}
    loaded = anyshard.jax.load(file, like, format="auto")["teacher"]["params"]
    assert_same(np.asarray(loaded["bias"]), saved["teacher"]["bias"].numpy())


def test_two_optimizers_of_one_model_fill_a_multi_transform(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    first, second = map(trained, model)
    for optimizer in (first, second, second):
        optimizer.step()
    anyshard.torch.save(path, {"model": model, "first": first, "second": second})
    parameters = dict.fromkeys("01", like_linear()["params"])
    tx = optax.multi_transform(dict.fromkeys("ab", optax.adam(1)), {"0": "a", "1": "b"})
    loaded = anyshard.jax.load(path, {"params": parameters, "opt_state": tx.init(parameters)})
    a, b = (state.inner_state[0] for state in loaded["opt_state"].inner_states.values())
    assert (a.count, b.count) == (1, 2)
    assert_same(
        np.asarray(b.nu["1"]["weight"]), second.state[model[1].weight]["exp_avg_sq"].numpy()
    )


def test_names_that_start_with_model_load_flat_and_nested(path, tmp_path):
    flat = {"model.norm.weight": full(1), "lm_head.weight": full(2)}
    tree = {"model": {"norm": {"weight": full(1)}}, "lm_head": {"weight": full(2)}}
    (folder := tmp_path / "hub").mkdir()
    save_file(jax.device_get(flat), folder / "model.safetensors", {"format": "pt"})
    assert_same_tree(anyshard.jax.load(folder, format="auto"), jax.device_get({"params": tree}))
    anyshard.jax.save(path, {"params": tree})
    for source in (folder, path):
        for like in (flat, tree, {"params": flat}, {"params": tree}):
            assert_same_tree(anyshard.jax.load(source, abstract(like), format="auto"), like)
        with refused("mismatch", "lm_head.weight"):
            anyshard.jax.load(source, {"model": tree["model"]}, format="auto")


def test_a_model_that_lacks_a_saved_layer_is_refused(path):
    anyshard.jax.save(path, layers := {"first": {"w": full(1)}, "second": {"w": full(2)}})
    del layers["second"]
    with refused("mismatch", "second.w", "partial=True"):
        anyshard.jax.load(path, layers)
    assert_same_tree(anyshard.jax.load(path, abstract(layers), partial=True), layers)


def test_a_parameter_takes_no_other_leaf_that_has_its_name(path):
    parameters = {"norm": {"scale": full(1)}}
    statistics = {"norm": {"scale": full(2)}}
    anyshard.jax.save(path, {"params": parameters, "batch_stats": statistics, "gain": full(3)})
    assert_same_tree(anyshard.jax.load(path, abstract(parameters)), parameters)
    with refused("mismatch", "not in the checkpoint: 'gain'"):
        anyshard.jax.load(path, {"params": parameters | {"gain": full(0)}})
    with refused("mismatch", "not in the checkpoint: 'norm.scale'"):
        anyshard.jax.load(path, {"buffers": statistics})


def test_a_key_named_value_need_not_be_a_box(path):
    anyshard.jax.save(path, {"params": {"head": {"policy": full(1), "value": full(2)}}})
    only = {"params": {"head": {"value": full(2)}}}
    assert_same_tree(anyshard.jax.load(path, abstract(only), partial=True), only)


def test_an_array_where_none_was_saved_is_missing(path):
    anyshard.jax.save(path, {"model": {"weight": full(1), "bias": None}})
    like = {"model": {"weight": full(0), "bias": full(7)}}
    loaded = anyshard.jax.load(path, like, strict=False)
    assert_same_tree(loaded["model"], {"weight": full(1), "bias": full(7)})


def test_a_value_can_be_renamed(path):
    anyshard.jax.save(path, {"w": full(1), "log": {"epochs": 3}})
    assert anyshard.jax.load(path, {"epoch": 0}, rename={"epoch": "log.epochs"}) == {"epoch": 3}
    with refused("invalid_argument", "like="):
        anyshard.jax.load(path, rename=str.upper)


def test_every_count_and_key_follows_a_chain_that_has_grown_or_shrunk(path):
    parameters, clip = {"w": full(0)}, optax.clip(1)
    parts = optax.scale_by_adam(), optax.scale_by_schedule(abs), optax.add_noise(1, 1, key=0)
    chains = [parts, (clip, *parts), (parts[0], clip, optax.chain(clip, *parts[1:]))]
    trees = [{"params": parameters, "opt_state": optax.chain(*c).init(parameters)} for c in chains]
    for saved in map(numbered, trees):
        anyshard.jax.save(path, saved, overwrite=True)
        for like in trees:
            assert_same_tree(anyshard.jax.load(path, like), numbered(like))


def train_state():
    parameters = {"layers": [{"frozen": jnp.zeros(1), "lora": full(0)} for _ in range(2)]}
    state = {"params": parameters, "opt_state": optax.adamw(1).init(parameters)}
    return numbered({"state": state, "step": jnp.int32(0), "key": jax.random.key(0), "ema": None})


def test_a_delta_has_its_own_tree_and_not_its_bases(path, tmp_path):
    tree = train_state()
    anyshard.jax.save(base := tmp_path / "base", {"model": tree["state"]["params"], "old": None})
    anyshard.jax.save(path, tree, base=base, inherit=["layers.0.frozen", "layers.1.frozen"])
    anyshard.jax.save(whole := tmp_path / "whole", tree)
    assert_same_tree(anyshard.jax.load(path), anyshard.jax.load(whole))
    assert anyshard.open(path).values == {"step": tree["step"]}


def test_a_transform_keeps_the_lists_counts_and_empty_nodes(path, tmp_path):
    anyshard.jax.save(path, train_state())
    steps = [{"drop": "layers.*.frozen"}, {"rename": "layers.{n}.lora", "to": "layers.{n}.a"}]
    anyshard.reshard(path, tmp_path / "new", transform=steps)
    expected = anyshard.jax.load(path)
    adam = expected["state"]["opt_state"][0]
    for own in (expected["state"]["params"], adam["mu"], adam["nu"]):
        own["layers"] = [{"a": layer["lora"]} for layer in own["layers"]]
    assert_same_tree(anyshard.jax.load(tmp_path / "new"), expected)


@pytest.mark.parametrize(
    "forged",
    [
        {LEAF: ["a", [], 0, 0]},
        {LEAF: ["a", [[["list"], 0]], 0, 1]},
        {LEAF: ["a", ["b"], 5, 9]},
        {LEAF: ["a", [["list", 2**60]], 0, 1]},
        {LEAF: np.ones(4), OTHER_LEAVES: np.ones(2), KEY_IMPLEMENTATION: b"x"},
        {OTHER_LEAVES: [[[], None], [["a", "x"], {}], [[None], ""], 3]},
    ],
)
def test_forged_notes_lose_no_tensor(path, tmp_path, forged):
    arrays = {"a": np.zeros(2), "b": np.ones(2)}
    anyshard.save(path, {n: anyshard.Shard(a, attributes=forged) for n, a in arrays.items()})
    assert sorted(leaf[0] for leaf in jax.tree.leaves(anyshard.jax.load(path))) == [0, 1]
    anyshard.export(path, tmp_path / "out", to="orbax")
    assert len(anyshard.open(tmp_path / "out", format="orbax").tensors) == 2


@pytest.mark.parametrize("implementation", ["unheard of", "rbg"])
def test_keys_that_jax_cannot_make_are_named(path, implementation):
    shard = anyshard.Shard(np.zeros(2, np.uint32), attributes={KEY_IMPLEMENTATION: implementation})
    anyshard.save(path, {"key": shard})
    with refused("mismatch", "'key'", implementation):
        anyshard.jax.load(path)


@pytest.mark.parametrize("wrap", [lambda tx: optax.chain(tx, tx), optax.flatten])
def test_state_that_is_no_slot_is_not_left_behind_by_a_transform(path, wrap):
    parameters, tx = {"w": jnp.arange(4.0).reshape(2, 2)}, wrap(optax.trace(0.5))
    state = tx.update(parameters, tx.init(parameters))[1]
    anyshard.jax.save(path, tree := {"params": parameters, "opt_state": state})
    transpose = {"permute": "w", "dims": [1, 0]}
    with refused("invalid_argument", "opt_state", "state of 'w'"):
        anyshard.jax.load(path, tree, transform=transpose)
    weights = anyshard.jax.load(path, parameters, transform=transpose)
    assert_same_tree(weights, {"w": parameters["w"].T})
    if wrap is not optax.flatten:
        both = anyshard.jax.load(path, tree, transform=transpose | {"permute": "*w"})
        assert_same_tree(both, jax.tree.map(jnp.transpose, tree))
