"""Whatever a pytree holds comes back as it was, and a tree that does not fit is refused."""

import collections
import functools
import http

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import anyshard
import anyshard.jax
from anyshard import _dtypes
from support.helpers import arange, assert_same, random_bits, refused
from support.jax_jobs import abstract, assert_same_tree, mesh_of, placed, spread

pytestmark = pytest.mark.integration

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
LABELS = {"Dense_0": "fast", "Dense_1": "slow", "LayerNorm_0": "frozen"}
OPTIMIZERS = {
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0, 9)),
    "chain": optax.chain(
        optax.clip_by_global_norm(1),
        optax.masked(optax.scale_by_adam(), {name: name == "Dense_0" for name in LABELS}),
        optax.trace(0.9),
        optax.trace(0.5),
        optax.add_noise(0.01, 0.5, key=3),
        optax.ema(0.9),
        optax.scale(-0.1),
    ),
    "multi_transform": optax.multi_transform(
        {"fast": optax.lion(0.1), "slow": optax.adam(0.01), "frozen": optax.set_to_zero()}, LABELS
    ),
    "accumulating": optax.MultiSteps(optax.inject_hyperparams(optax.adamw)(0.1), 2),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
}


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(nn.LayerNorm()(nn.tanh(nn.Dense(8)(x))))


MODEL = Linen()


def linen_state(tx, seed):
    parameters = MODEL.init(jax.random.key(seed), X)["params"]
    return TrainState.create(apply_fn=MODEL.apply, params=parameters, tx=tx)


@jax.jit
def linen_step(state):
    gradients = jax.grad(lambda p: jnp.square(MODEL.apply({"params": p}, X) - X).mean())
    return state.apply_gradients(grads=gradients(state.params))


def after(count, step, state):
    return functools.reduce(lambda state, _: step(state), range(count), state)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_resumes_exactly_on_its_mesh_and_to_rounding_on_another(path, name):
    tx = OPTIMIZERS[name]
    state = after(3, linen_step, spread(linen_state(tx, 0), mesh_of(dp=2, tp=4)))
    anyshard.jax.save(path, state)
    unbroken = after(3, linen_step, state)

    resumed = anyshard.jax.load(path, abstract(state))
    assert_same_tree(resumed, state)
    assert_same_tree(after(3, linen_step, resumed), unbroken)

    fresh = spread(linen_state(tx, 1), mesh_of(x=4))
    moved = anyshard.jax.load(path, fresh)
    assert_same_tree(moved.params, state.params, fresh.params)
    assert_same_tree(moved.opt_state, state.opt_state, fresh.opt_state)
    assert (type(moved.step), moved.step) == (int, 3)
    ended = after(3, linen_step, moved).params
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), ended, unbroken.params)


def test_names_roles_groups_and_steps(path):
    state = after(2, linen_step, linen_state(OPTIMIZERS["multi_transform"], 0))
    anyshard.jax.save(path, state)
    checkpoint = anyshard.open(path)
    assert checkpoint.values == {"step": 2}
    assert checkpoint.tensors["LayerNorm_0.scale"].role == "parameter"
    moment = state.opt_state.inner_states["slow"].inner_state[0].nu["Dense_1"]["kernel"]
    assert_same(checkpoint.read("optimizer/Dense_1.kernel/exp_avg_sq"), np.asarray(moment))
    optimizer = checkpoint.optimizers["optimizer"]
    assert optimizer.groups["fast"].parameters == ("Dense_0.bias", "Dense_0.kernel")
    assert optimizer.state["Dense_1.bias"] == {"step": 2}


def test_two_counts_of_one_parameter_are_both_kept(path):
    tx, parameters = optax.chain(optax.scale_by_adam(), optax.ema(0.9)), {"w": jnp.ones(2)}
    adam, ema = tx.init(parameters)
    counted = adam._replace(count=jnp.int32(7)), ema._replace(count=jnp.int32(4))
    anyshard.jax.save(path, tree := {"params": parameters, "opt_state": counted})
    assert_same_tree(anyshard.jax.load(path, abstract(tree)), tree)


def test_nnx(path):
    def job(seed):
        rngs = nnx.Rngs(seed)
        layers = (
            nnx.Linear(4, 4, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        model = nnx.Sequential(*layers)
        return model, nnx.Optimizer(model, OPTIMIZERS["adamw"], wrt=nnx.Param)

    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.square(m(X) - X).mean())(model))
        return {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}

    first, second = job(0), job(1)
    anyshard.jax.save(path, train(*first))
    assert "optimizer/layers.0.kernel/exp_avg" in anyshard.open(path).tensors
    loaded = anyshard.jax.load(path, train(*second))
    nnx.update(second[0], loaded["model"])
    nnx.update(second[1], loaded["optimizer"])
    module = anyshard.jax.load(path, {"model": nnx.eval_shape(lambda: job(2)[0])})["model"]
    assert_same_tree(nnx.state(module), loaded["model"])
    assert_same_tree(train(*second), train(*first))


@pytest.mark.parametrize("wrap", [lambda m, o: (m, o), lambda m, o: {"model": m, "opt_state": o}])
def test_equinox_keeps_its_functions(path, wrap):
    def tree(seed):
        model = eqx.nn.MLP(4, 2, 8, 1, jax.nn.gelu, key=jax.random.key(seed))
        arrays = eqx.filter(model, eqx.is_array)
        return wrap(model, (adam := optax.adam(0.1)).update(arrays, adam.init(arrays))[1])

    anyshard.jax.save(path, saved := tree(0))
    assert_same_tree(anyshard.jax.load(path, tree(1)), saved)


Pair = collections.namedtuple("Pair", "first second")


def odds_and_ends():
    mesh = mesh_of(a=2, b=2)
    return {
        "keys": [
            jax.random.key(1),
            spread(jax.random.split(jax.random.key(2, impl="rbg"), 4), mesh),
        ],
        "old key": jax.random.PRNGKey(3),
        "numbers": (1, 2**70, -0.5, True, "text", b"\0", np.float16(0.1), np.uint64(2**64 - 1)),
        "nothing": [None, {}, [], (), {"inside": None}],
        "host": arange(2, 3, dtype=np.int64),
        "hollow": placed(np.zeros((0, 4), np.float32), mesh, None, "b"),
        "by number": {0: jnp.ones(1), 10: jnp.zeros(1), 2: 5},
        "clash": {"a.b": jnp.ones(2), "a": {"b": jnp.zeros(2)}, "value": {"value": jnp.ones(3)}},
        "params": {"host": jnp.ones(4), "haiku/~/linear": {"w": jnp.ones(5)}, "": jnp.ones(6)},
        "step": jnp.uint8(200),
    }


def test_odds_and_ends_come_back_with_and_without_a_template(path):
    anyshard.jax.save(path, tree := odds_and_ends())
    assert_same_tree(anyshard.jax.load(path, abstract(tree)), tree)
    bare = anyshard.jax.load(path)
    assert_same_tree(bare.pop("keys"), tree.pop("keys"), [0, 0])
    assert bare.pop("numbers") == tree.pop("numbers")
    assert_same_tree(bare, jax.device_get(tree))


@pytest.mark.parametrize("tree", [3, [], {"a": [1, None, (2.5,)]}, np.ones(2), [np.ones(2), 1]])
def test_the_smallest_trees(path, tree):
    anyshard.jax.save(path, tree)
    assert_same_tree(anyshard.jax.load(path), tree)
    assert_same_tree(anyshard.jax.load(path, tree), tree)


def test_custom_nodes_are_dicts_with_no_template(path):
    anyshard.jax.save(path, Pair(jnp.ones(2), optax.EmptyState()))
    assert_same_tree(anyshard.jax.load(path), {"first": np.ones(2, np.float32), "second": None})


def test_every_dtype_keeps_its_bits(path):
    with jax.enable_x64():
        names = [name for name in _dtypes.NAMES if name != "bool"]
        tree = {n: placed(random_bits((8, 4), n), mesh_of(a=8), "a") for n in names}
        anyshard.jax.save(path, tree)
        like = {n: placed(np.zeros((8, 4), n), mesh_of(a=4), None, "a") for n in names}
        assert_same_tree(anyshard.jax.load(path, like), tree, like)
    with refused("mismatch", "int64", "jax_enable_x64"):
        anyshard.jax.load(path, {"int64": jax.ShapeDtypeStruct((8, 4), np.int64)})


def test_weak_types_and_free_arrays_stay_so(path):
    tree = {"weak": jnp.full(2, 0.5), "free": jnp.ones(2), "step": jnp.asarray(3)}
    anyshard.jax.save(path, tree)
    loaded = anyshard.jax.load(path, tree)
    assert (loaded["weak"] * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16
    assert loaded["step"].weak_type and not loaded["free"].weak_type
    assert (loaded["free"] + placed(np.ones(2), mesh_of(a=2), "a")).tolist() == [2, 2]


def test_a_fresh_tree_takes_what_the_run_has_made_of_its_placeholders(path):
    anyshard.jax.save(path, {"best": 0.25, "deep": {"seen": jnp.int32(9)}, "epoch": 4})
    loaded = anyshard.jax.load(path, {"best": None, "deep": {"seen": 0}, "epoch": jnp.int32(0)})
    assert_same_tree(loaded, {"best": 0.25, "deep": {"seen": 9}, "epoch": jnp.int32(4)})


def test_enums_and_big_endian_arrays(path):
    anyshard.jax.save(path, {"status": http.HTTPStatus.GONE, "w": np.arange(3, dtype=">i4")})
    loaded = anyshard.jax.load(path, {"status": http.HTTPStatus.OK, "w": jnp.zeros(3, int)})
    assert_same_tree(loaded, {"status": http.HTTPStatus.GONE, "w": jnp.arange(3)})


def test_what_a_leaf_cannot_become_is_refused(path):
    anyshard.jax.save(path, {"huge": 1e300, "w": jnp.ones(2)})
    with refused("mismatch", "cannot hold the saved 1e+300", "keys, but float32"):
        anyshard.jax.load(path, {"huge": jnp.float32(0), "w": jax.random.key(0)}, cast=True)
    for function in (anyshard.jax.load, anyshard.jax.save):
        with refused("invalid_argument", "'w'", "outside of jax.jit"):
            jax.jit(functools.partial(function, path))({"w": jnp.ones(2)})


class Weights:
    def __call__(self):
        pass


@pytest.mark.parametrize(
    ("leaf", "words"),
    [
        (lambda: {1, 2}, "a set is no array"),
        (Weights, "a Weights is no array"),
        (lambda: functools.partial(jnp.dot, jnp.ones(2)), "a partial is no array"),
        (lambda: jnp.ones(2, jnp.int4), "int4"),
        (lambda: jax.ShapeDtypeStruct((2,), jnp.int32), "has no data"),
        (lambda: (x := jnp.ones(2), x.delete())[0], "deleted or donated"),
        (lambda: np.complex64(1j), "cannot be stored"),
        (lambda: np.ma.array([1, 2], mask=[0, 1]), "mask would be lost"),
    ],
)
def test_what_cannot_be_saved_is_named(path, leaf, words):
    with pytest.raises(anyshard.Error, match=words) as caught:
        anyshard.jax.save(path, {"w": jnp.ones(2), "odd": [leaf()]})
    assert "odd" in str(caught.value)
    assert not path.exists()


def two_models(first, second):
    return {key: {"params": {"w": jnp.full(2, n)}} for n, key in enumerate((first, second))}


@pytest.mark.parametrize("keys", [("state", "ema"), ("critic", "generator")])
def test_a_part_of_the_tree_gets_its_own_model_and_no_other(path, keys):
    anyshard.jax.save(path, tree := two_models(*keys))
    for key in keys:
        assert_same_tree(anyshard.jax.load(path, {key: abstract(tree[key])}), {key: tree[key]})
    with refused("mismatch", "not in the checkpoint: 'w'"):
        anyshard.jax.load(path, {"teacher": tree[keys[0]]})


def test_the_weights_alone_need_no_option_in_any_wrapping(path):
    state = after(1, linen_step, linen_state(OPTIMIZERS["adamw"], 0))
    anyshard.jax.save(path, state)
    for wrap in (lambda p: p, lambda p: {"params": p}, lambda p: {"model": {"params": p}}):
        assert_same_tree(anyshard.jax.load(path, wrap(abstract(state.params))), wrap(state.params))


def test_moments_follow_a_chain_that_has_grown(path):
    state = after(2, linen_step, linen_state(optax.adam(0.1), 0))
    anyshard.jax.save(path, state)
    grown = linen_state(optax.chain(optax.clip(1), optax.adam(0.1)), 1)
    assert_same_tree(anyshard.jax.load(path, grown).opt_state[1], state.opt_state)


def test_every_difference_is_listed(path):
    saved = {
        "a": jnp.ones(2),
        "b": jnp.ones(2),
        "c": jnp.ones(2),
        "k": jax.random.key(0, impl="rbg"),
    }
    anyshard.jax.save(path, {"params": saved, "log": [1.5, 2], "n": 0.5})
    like = saved | {"a": jnp.ones(3), "b": jnp.ones(2, jnp.bfloat16), "d": jnp.ones(2)}
    like["k"], _ = jax.random.key(0, impl="unsafe_rbg"), like.pop("c")
    words = ["'a'", "(3,)", "cast=True", "checkpoint: 'd'", "'c', 'log.0', 'log.1'", "unsafe_rbg"]
    with refused("mismatch", *words, "cannot hold the saved 0.5"):
        anyshard.jax.load(path, {"params": like, "log": [], "n": jnp.int32(0)})


def test_options_that_allow_a_difference(path):
    anyshard.jax.save(path, {"params": {"old": jnp.full(2, 1.5, "f"), "gone": jnp.ones(1)}})
    like = {"params": {"new": jnp.zeros(2, jnp.bfloat16), "extra": jnp.full(1, 7)}}
    loaded = anyshard.jax.load(path, like, rename={"new": "old"}, cast=True, strict=False)
    expected = {"new": jnp.full(2, 1.5, jnp.bfloat16), "extra": jnp.full(1, 7)}
    assert_same_tree(loaded["params"], expected)
    only = anyshard.jax.load(path, {"params": {"gone": jnp.zeros(1)}}, partial=True)
    assert only["params"]["gone"] == 1
    with pytest.raises(TypeError, match="'policy'"):
        anyshard.jax.load(path, like, policy="cycle")
