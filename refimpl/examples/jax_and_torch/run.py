"""Train in JAX on a 2x2 mesh, go on under FSDP2 on 3 ranks, and come back to JAX.

It prints each step's loss beside that of a JAX run which never stopped. It needs no GPU.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from task import HIDDEN, TO_JAX, VOCABULARY, WEIGHT_DECAY, WIDTH, batch, learning_rate

import anyshard.jax

LEG = 10  # steps
TOLERANCE = 1e-4


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.LayerNorm(name="norm")(nn.Embed(VOCABULARY, WIDTH, name="embed")(tokens))
        return nn.Dense(VOCABULARY, name="head")(nn.tanh(nn.Dense(HIDDEN, name="up")(x)))


def new_state(seed):
    model, mesh = Model(), Mesh(np.reshape(jax.devices(), (2, 2)), ("fsdp", "tp"))
    parameters = model.init(jax.random.key(seed), batch(0)[0])["params"]
    adamw = optax.adamw(learning_rate, weight_decay=WEIGHT_DECAY)
    state = TrainState.create(apply_fn=model.apply, params=parameters, tx=adamw)
    specs = [P(), P("tp"), P("fsdp", "tp")]
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, specs[np.ndim(x)])), state)


@partial(jax.jit, donate_argnums=0)
def take_step(state, tokens, targets):
    def loss_of(parameters):
        logits = state.apply_fn({"params": parameters}, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def train(state, last_step):
    losses = []
    for step in range(int(state.step), last_step):
        state, loss = take_step(state, *batch(step))
        losses.append(float(loss))
    return state, losses


def train_in_torch(source, destination, last_step):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 3, *address]
    command = [*torchrun, Path(__file__).with_name("torch_leg.py"), source, destination, last_step]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    output = subprocess.check_output(
        list(map(str, command)), env=os.environ | loopback | {"OMP_NUM_THREADS": "1"}
    )
    return json.loads(output.splitlines()[-1])


def main(folder):
    _, unbroken = train(new_state(0), 3 * LEG)

    state, first = train(new_state(0), LEG)
    anyshard.jax.save(folder / "from-jax", state)
    second = train_in_torch(folder / "from-jax", folder / "from-torch", 2 * LEG)
    state = anyshard.jax.load(folder / "from-torch", new_state(1), transform=TO_JAX)
    _, third = train(state, 3 * LEG)

    losses = first + second + third
    for step, (loss, expected) in enumerate(zip(losses, unbroken, strict=True)):
        print(f"{step:3} {'torch' if step // LEG == 1 else 'jax':6} {loss:.6f} {expected:.6f}")
    gap = np.abs(np.divide(losses, unbroken) - 1).max()
    print(f"The losses differ from the unbroken run's by at most {gap:.1e} of their size.")
    return gap < TOLERANCE


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
