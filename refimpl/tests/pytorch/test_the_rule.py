"""Modules x optimizers x schedulers x routes, each against plain PyTorch and an unbroken run."""

import functools
import io
import itertools

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler as schedules

from support.resuming import NATIVE, ROUTES, check_resumes, mlp

pytestmark = pytest.mark.filterwarnings("ignore")


def hooked(write, read=None):
    model = mlp()
    model.register_state_dict_post_hook(lambda _, entries, *__: write(entries))
    if read:
        model.register_load_state_dict_pre_hook(lambda _, entries, *__: read(entries))
    return model


def with_extra_state(pack, unpack):
    class Counting(nn.Linear):
        seen = ()

        def forward(self, inputs):
            self.seen += (len(self.seen) + 1,)
            return super().forward(inputs) / sum(self.seen)

        def get_extra_state(self):
            return pack(self.seen)

        def set_extra_state(self, state):
            self.seen = tuple(unpack(state))

    return nn.Sequential(Counting(4, 2))


class Growing(nn.Linear):
    """Has no buffer until it has run, and so makes one from whatever a load gives it."""

    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("first", None)

    def forward(self, inputs):
        self.first = inputs if self.first is None else self.first
        return super().forward(inputs + self.first)

    def _load_from_state_dict(self, entries, prefix, *others):
        self.first = torch.empty_like(entries[prefix + "first"])
        super()._load_from_state_dict(entries, prefix, *others)


class Detaching(nn.Linear):
    def state_dict(self, *arguments, **options):
        return dict(super().state_dict())


def observed():
    from torch.ao import quantization

    model = mlp()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


MODULES = {
    "plain": mlp,
    "bfloat16": lambda: mlp().bfloat16(),
    "tied": tied,
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 3)),
    "compiled": lambda: torch.compile(mlp(), backend="eager"),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
    "observers that resize": observed,
    "a buffer that appears": lambda: nn.Sequential(Growing()),
    "detaches": lambda: Detaching(4, 2),
    "hook renames": lambda: hooked(
        lambda d: d.update(w=d.pop("0.weight")), lambda d: d.update({"0.weight": d.pop("w")})
    ),
    "hook splits": lambda: hooked(
        lambda d: d.update(zip("qk", d.pop("0.weight").split([2, 4]), strict=True)),
        lambda d: d.update({"0.weight": torch.cat([d.pop("q"), d.pop("k")])}),
    ),
    "hook copies": lambda: hooked(lambda d: d.update({k: v.clone() for k, v in d.items()})),
    "extra tensor": lambda: with_extra_state(
        lambda seen: torch.tensor(seen, dtype=torch.uint8), torch.Tensor.tolist
    ),
    "extra dict": lambda: with_extra_state(
        lambda seen: {"n": len(seen), "all": [torch.tensor(n) for n in seen]},
        lambda state: map(int, state["all"][: state["n"]]),
    ),
    "extra bytes": lambda: with_extra_state(lambda s: io.BytesIO(bytes(s)), io.BytesIO.getvalue),
}


class Warming(optim.SGD):
    """Keeps a count outside `state`."""

    calls = 0

    def step(self, closure):
        self.calls += 1
        self.param_groups[0]["lr"] = self.calls / 100
        return super().step(closure)

    def state_dict(self):
        return super().state_dict() | {"calls": torch.tensor(self.calls)}

    def load_state_dict(self, state):
        self.calls = int(state["calls"])
        super().load_state_dict(state)


class Projector:
    def __init__(self, basis):
        self.basis = basis


class Projecting(optim.Optimizer):
    """Holds objects, and gives dicts."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for each in group["params"]:
                projector = self.state[each].setdefault("projector", Projector(each.grad.sign()))
                each.data -= group["lr"] * each.grad * projector.basis

    def state_dict(self):
        given = super().state_dict()
        states = given["state"].items()
        return given | {"state": {k: {"projector": vars(v["projector"])} for k, v in states}}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        for each in self.state.values():
            each["projector"] = Projector(**each["projector"])


class Boxed(optim.Adam):
    """Its state dict has another shape."""

    def state_dict(self):
        return {"version": 2, "inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Global(optim.SGD):
    """Keeps state that belongs to no parameter, and makes a setting as it goes."""

    def step(self, closure):
        self.state["k"] = self.state.get("k", torch.ones(1)) * 0.9
        for group in self.param_groups:
            group.setdefault("decay", torch.tensor(0.3)).mul_(0.7)
            group["lr"] = float(self.state["k"] * group["decay"])
        return super().step(closure)


def hooked_optimizer(parameters):
    def negated(_, state):
        states = state["state"].items()
        return state | {"state": {k: v | {"exp_avg": -v["exp_avg"]} for k, v in states}}

    optimizer = optim.Adam(parameters)
    optimizer.register_state_dict_post_hook(negated)
    optimizer.register_load_state_dict_pre_hook(negated)
    return optimizer


def matrices(parameters):
    return [each for each in parameters if each.ndim == 2]


STOCK = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
}
OPTIMIZERS = STOCK | {
    "SGD": functools.partial(optim.SGD, momentum=0.9),
    "LBFGS": functools.partial(optim.LBFGS, lr=0.1, max_iter=2),
    "backwards": lambda parameters: optim.Adam(parameters[::-1]),
    "two groups": lambda ps: optim.Adam([{"params": ps[1:]}, {"params": ps[:1], "lr": 0.1}]),
    "hooks": hooked_optimizer,
    "holds objects": Projecting,
    "extra entries": functools.partial(Warming, momentum=0.5),
    "another shape": Boxed,
    "state of its own": functools.partial(Global, momentum=0.5),
}
if "Muon" in STOCK:
    OPTIMIZERS["Muon"] = lambda parameters: optim.Muon(matrices(parameters))
# DCP's get_optimizer_state_dict fails on these, or drops what they need.
NOT_IN_DCP = ("extra entries", "another shape", "state of its own")


class Decay:
    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 1 / self.calls


class WithFunction(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.shape = lambda step: 0.5**step
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.shape(self.last_epoch) for rate in self.base_lrs]


SCHEDULERS = {
    "none": None,
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 9),
    "milestones": lambda o: schedules.MultiStepLR(o, [2, 4]),
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 1 / (step + 1)),
    "partial": lambda o: schedules.LambdaLR(o, functools.partial(pow, 0.7)),
    "callable object": lambda o: schedules.MultiplicativeLR(o, Decay()),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.LambdaLR(o, functools.partial(pow, 0.9))], [4]
    ),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.1, 20, cycle_momentum=False),
    "holds a function": WithFunction,
}


def check(path, module, optimizer, scheduler, route):
    def make():
        model = MODULES[module]()
        state = {"model": model, "optimizer": OPTIMIZERS[optimizer](list(model.parameters()))}
        if SCHEDULERS[scheduler]:
            state["scheduler"] = SCHEDULERS[scheduler](state["optimizer"])
        return state

    with torch.compiler.set_stance("force_eager"):
        check_resumes(make, route, path)


def can_write(optimizer, scheduler, route):
    is_unpicklable = scheduler == "holds a function" and route not in NATIVE
    return not is_unpicklable and not (route == "dcp" and optimizer in NOT_IN_DCP)


def table(modules, optimizers, schedulers):
    rows = itertools.product(modules, optimizers, schedulers, ROUTES)
    return [row for row in rows if can_write(*row[1:])]


@pytest.mark.parametrize(
    ("module", "optimizer", "scheduler", "route"),
    dict.fromkeys(
        table(MODULES, ["AdamW"], ["none"])
        + table(["plain"], OPTIMIZERS, ["none"])
        + table(["plain"], ["AdamW"], SCHEDULERS)
    ),
)
def test_each_by_itself(path, module, optimizer, scheduler, route):
    check(path, module, optimizer, scheduler, route)


@pytest.mark.integration
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("module", MODULES)
def test_each_module_with_each_optimizer(tmp_path, module, optimizer):
    """The schedulers take turns, so that each meets every module, optimizer and route."""
    if (module, optimizer) in (("lazy", "Adagrad"), ("lazy", "Muon"), ("lazy", "Adafactor")):
        pytest.skip("PyTorch cannot make this optimizer for parameters that have no shape")
    turn = list(MODULES).index(module) + list(OPTIMIZERS).index(optimizer)
    for number, route in enumerate(ROUTES):
        scheduler = list(SCHEDULERS)[(turn + 2 * number) % len(SCHEDULERS)]
        if can_write(optimizer, scheduler, route):
            check(tmp_path / str(number), module, optimizer, scheduler, route)
