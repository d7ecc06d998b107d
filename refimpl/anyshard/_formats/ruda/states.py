"""One parameter's optimizer state, of any optimizer: from ruda's tree to named slots, and back.

The slots of ruda's own optimizers take PyTorch's names, and others are named by their paths. A
template is the tree with names for its leaves. It is stored unless the names alone imply it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import repeat
from typing import Any

from anyshard._documents.envelope import count
from anyshard._documents.tags import MASTER_SLOT
from anyshard._formats.ruda.wire import FLOATS, filled

STEP, VELOCITY, TEMPLATE = "step", "momentum_buffer", "ruda_state"
WRAPPERS = "ruda_wrappers"  # In earlier imports: a choice's branches, and the master among them.

_ADAN = ("exp_avg", "exp_avg_sq", "exp_avg_diff", "neg_pre_grad")
_ADAM = {"time": STEP, "moment_1": "exp_avg", "moment_2": "exp_avg_sq"}
_RMSPROP = {"square_avg": {"square_avg": "square_avg"}}
_RMSPROP |= {"centered": {"grad_avg": "grad_avg?", "avg": "avg"}}
_TEMPLATES: list[dict[str, Any]] = [  # A name that ends in "?" may be nil.
    {"momentum": {"velocity": VELOCITY}},
    {"momentum": _ADAM | {"max_moment_2": "max_exp_avg_sq?"}},
    {"momentum": {"time": STEP, **{name: name for name in _ADAN}}},
    {"lr_decay": {"time": STEP, "sum": "sum"}},
    _RMSPROP | {"momentum": {"buf": f"{VELOCITY}?"}},
]
_NAMES = {(a, b): name for each in _TEMPLATES for a in each for b, name in each[a].items()}
_OWN = ("Sgd", "Adam", "AdamW", "AdaGrad", "RmsProp", "Adan")
_TAGS = {"Left", "Right", *_OWN, *(f"Master{name}" for name in _OWN)}


@lru_cache(maxsize=1024)
def read_state(packed: bytes) -> tuple[dict[str, str | None], dict[str, Any]]:
    """From a state with gaps for its tensors: its slots, with any dtype it gives, and scalars."""
    slots: dict[str, str | None] = {}
    scalars: dict[str, Any] = {}

    def name(path: tuple[Any, ...], into: dict[str, Any], value: Any) -> str:
        text: str = _NAMES.get(path, ".".join(map(str, path)) or "state").removesuffix("?")
        while text in slots or text in scalars:
            text += "_"
        into[text] = value
        return text

    def walk(tree: Any, path: tuple[Any, ...]) -> Any:
        match tree:
            case (str(code), held) if held is ... and code in FLOATS:
                return (name(path, slots, FLOATS[code]),)
            case (held, dict() | None as inner) if held is ... and not path:
                return [name((MASTER_SLOT,), slots, None), walk(inner, ())]
            case (int(time), (str(), _), _) if not path:  # LAMB or Adafactor
                return [walk(time, (STEP,)), *(walk(tree[n], (n,)) for n in (1, 2))]
            case dict():
                is_tag = not path and len(tree) == 1 and tree.keys() <= _TAGS
                return {k: walk(v, () if is_tag else (*path, k)) for k, v in tree.items()}
            case tuple() | None:
                return None if tree is None else [walk(x, (*path, n)) for n, x in enumerate(tree)]
        return name(path, slots, None) if tree is ... else name(path, scalars, tree)

    template = walk(filled(packed, repeat(...)), ())
    scalars |= {VELOCITY: None} if template == {"momentum": None} else {}
    if isinstance(scalars.get(STEP), int):
        count(scalars[STEP], "a state's time", limit=2**64 - 1)
    is_implied = template_of(slots, scalars) == template
    return slots, scalars if is_implied else scalars | {TEMPLATE: template}


def template_of(slots: Collection[str], scalars: Mapping[str, Any]) -> Any:
    """None, if no optimizer of ruda has these slots."""
    if TEMPLATE in scalars:
        return scalars[TEMPLATE]
    names = frozenset(slots) - {MASTER_SLOT}
    tree = _implied(names) if names else {"momentum": None} if VELOCITY in scalars else None
    wrappers = scalars.get(WRAPPERS, [MASTER_SLOT] * (MASTER_SLOT in slots))
    for wrapper in reversed(wrappers) if tree or not names else ():
        tree = [MASTER_SLOT, tree] if wrapper == MASTER_SLOT else {wrapper: tree}
    return tree


@lru_cache(maxsize=64)
def _implied(slots: frozenset[str]) -> Any:
    for template in _TEMPLATES:
        names = {name for part in template.values() for name in part.values()} - {STEP}
        if {n for n in names if n[-1] != "?"} <= slots <= {n.removesuffix("?") for n in names}:
            held = {name: n for name in (STEP, *names) if (n := name.rstrip("?")) in {STEP, *slots}}
            parts = {a: {b: held.get(n) for b, n in part.items()} for a, part in template.items()}
            return {key: part if any(part.values()) else None for key, part in parts.items()}
    return None


def build_state(template: Any, leaves: Mapping[Any, Any]) -> Any:
    """`leaves` has each name, and for a buffer that carries its dtype, the name in a tuple."""
    if type(template) is dict:
        return {key: build_state(child, leaves) for key, child in template.items()}
    if type(template) is list:
        return [build_state(child, leaves) for child in template]
    return template and leaves[template]


def leaves_of(template: Any) -> list[Any]:
    if type(template) in (dict, list):
        inside = template.values() if type(template) is dict else template
        return [leaf for child in inside for leaf in leaves_of(child)]
    return [template] if template else []
