"""One parameter's optimizer state, of any optimizer: from ruda's tree to named slots, and back.

The slots of ruda's own optimizers take PyTorch's names, and others are named by their paths. A
template is the tree with names for its leaves. It is stored unless the names alone imply it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from anyshard._documents.envelope import count
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import Error
from anyshard._formats.ruda.wire import FLOATS, Tensor, filled, with_gaps
from anyshard._sources.problems import refused, unsupported

STEP, VELOCITY, TEMPLATE = "step", "momentum_buffer", "ruda_state"
WRAPPERS = "ruda_wrappers"  # In earlier imports: a choice's branches, and the master among them.

_ADAN = ("exp_avg", "exp_avg_sq", "exp_avg_diff", "neg_pre_grad")
_ADAM = {"time": STEP, "moment_1": "exp_avg", "moment_2": "exp_avg_sq"}
_TEMPLATES: list[dict[str, Any]] = [  # A name that ends in "?" may be nil.
    {"momentum": {"velocity": VELOCITY}},
    {"momentum": _ADAM | {"max_moment_2": "max_exp_avg_sq?"}},
    {"momentum": {"time": STEP, **{name: name for name in _ADAN}}},
    {"lr_decay": {"time": STEP, "sum": "sum"}},
    {
        "square_avg": {"square_avg": "square_avg"},
        "centered": {"grad_avg": "grad_avg?", "avg": "avg"},
        "momentum": {"buf": VELOCITY + "?"},
    },
]
_NAMES = {(a, b): name for each in _TEMPLATES for a in each for b, name in each[a].items()}
_OWN = ("Sgd", "Adam", "AdamW", "AdaGrad", "RmsProp", "Adan")
_TAGS = {"Left", "Right", *_OWN, *(f"Master{name}" for name in _OWN)}


class Form(NamedTuple):
    slots: dict[str, str | None]  # with its real dtype, where the state itself gives that
    scalars: dict[str, Any]


def read_state(tree: Any) -> tuple[Form, list[Tensor]]:
    packed, tensors = with_gaps(tree)
    if any(type(each) is not Tensor for each in tensors):
        raise unsupported("an optimizer's state holds a quantized tensor or a very long list")
    return _form_of(packed), tensors


@lru_cache(maxsize=1024)
def _form_of(packed: bytes) -> Form:
    """Most of a model's states differ only in their tensors."""
    form = Form({}, {})

    def name(path: tuple[Any, ...], into: dict[str, Any], value: Any) -> str:
        text = _NAMES.get(path, ".".join(map(str, path)) or "state").removesuffix("?")
        while text in form.slots or text in form.scalars:
            text += "_"
        into[text] = value
        return text

    def walk(tree: Any, path: tuple[Any, ...]) -> Any:
        match tree:
            case (str(code), held) if held is ... and code in FLOATS:
                return (name(path, form.slots, FLOATS[code]),)
            case (held, dict() | None as inner) if held is ... and not path:
                return [name((MASTER_SLOT,), form.slots, None), walk(inner, ())]
            case (int(time), (str(), _), _) if not path:  # LAMB or Adafactor
                return [walk(time, (STEP,)), *(walk(tree[n], (n,)) for n in (1, 2))]
            case dict():
                is_tag = not path and len(tree) == 1 and tree.keys() <= _TAGS
                return {k: walk(v, () if is_tag else (*path, k)) for k, v in tree.items()}
            case tuple():
                return [walk(each, (*path, n)) for n, each in enumerate(tree)]
            case None:
                return None
        return name(path, form.slots, None) if tree is ... else name(path, form.scalars, tree)

    template = walk(filled(packed, repeat(...)), ())
    if template == {"momentum": None}:
        form.scalars[VELOCITY] = None
    if isinstance(form.scalars.get(STEP), int):
        count(form.scalars[STEP], "a state's time", limit=2**64 - 1)
    try:
        is_implied = template_of(form.slots, form.scalars) == template
    except Error:
        is_implied = False
    return form if is_implied else Form(form.slots, form.scalars | {TEMPLATE: template})


def template_of(slots: Collection[str], scalars: Mapping[str, Any]) -> Any:
    if TEMPLATE in scalars:
        return scalars[TEMPLATE]
    names = set(slots) - {MASTER_SLOT}
    tree = _implied(names) if names else {"momentum": None} if VELOCITY in scalars else None
    for wrapper in reversed(scalars.get(WRAPPERS, [MASTER_SLOT] * (MASTER_SLOT in slots))):
        tree = [MASTER_SLOT, tree] if wrapper == MASTER_SLOT else {wrapper: tree}
    return tree


def _implied(slots: set[str]) -> Any:
    for template in _TEMPLATES:
        names = {name for part in template.values() for name in part.values()} - {STEP}
        if {n for n in names if n[-1] != "?"} <= slots <= {n.removesuffix("?") for n in names}:
            held = {name: n for name in (STEP, *names) if (n := name.rstrip("?")) in {STEP, *slots}}
            parts = {a: {b: held.get(n) for b, n in part.items()} for a, part in template.items()}
            return {key: part if any(part.values()) else None for key, part in parts.items()}
    raise refused(f"no optimizer of ruda has the slots {sorted(slots)}")


def build_state(template: Any, leaves: Mapping[Any, Any]) -> Any:
    """`leaves` has each name, and for a buffer that carries its dtype, the name in a tuple."""
    if type(template) is dict:
        return {key: build_state(child, leaves) for key, child in template.items()}
    if type(template) is list:
        return [build_state(child, leaves) for child in template]
    if template is not None and template not in leaves:
        what = "step count" if template == STEP else f"{template!r:.80}"
        raise refused(f"ruda needs its {what} too")
    return leaves.get(template)
