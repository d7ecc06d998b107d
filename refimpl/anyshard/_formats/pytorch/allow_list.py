"""The calls in a pickle that are understood, each with the function that stands in for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from anyshard import _dtypes
from anyshard._documents.packed import FP4
from anyshard._formats.pytorch.inert import Global, Instance, expect, expect_count, expect_counts
from anyshard._formats.pytorch.unpickle import Builders, checked_key
from anyshard._layout.integers import Shape, as_shape
from anyshard._sources.problems import malformed, unsupported

STORAGE_DTYPES = {
    "BoolStorage": "bool",
    "UntypedStorage": "uint8",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}

# An expanded view has more elements than its storage. A few bytes must not become terabytes.
_MOST_EXPANSION_BYTES = 2**24


@dataclass(frozen=True, slots=True)
class Storage:
    key: str
    dtype: _dtypes.DType
    nbytes: int


@dataclass(frozen=True, slots=True)
class TensorView:
    """A tensor as its pickle describes it. The offset and strides count elements."""

    storage: Storage
    dtype: _dtypes.DType
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    trainable: bool | None = None  # known only of a torch.nn.Parameter
    is_fp4: bool = False
    signs: tuple[str, ...] = ()  # "conj" and "neg", if it is such a view of its storage


@dataclass(frozen=True, slots=True)
class SubclassView:
    """A tensor subclass that has no storage of its own. Its tensors are among its attributes."""

    kind: Global
    dtype: _dtypes.DType
    shape: Shape
    attributes: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ShardedView:
    """A DTensor or a ShardedTensor. One rank's shards, and where they lie, are in its state."""

    kind: Global
    dtype: _dtypes.DType
    shape: Shape
    state: Any


def is_fp4(name: Any) -> bool:
    return isinstance(name, Global) and (name.module, name.name) == ("torch", FP4)


def dtype_of(name: Any) -> _dtypes.DType:
    if is_fp4(name):
        return _dtypes.named("uint8")
    if expect(name, Global, "a dtype").module != "torch" or name.name not in _dtypes.NAMES:
        raise unsupported(f"dtype {name} is not supported")
    return _dtypes.named(name.name)


def storage_of(identity: Any) -> Storage:
    """The storage that a persistent id names."""
    if len(expect(identity, tuple, "a persistent id")) not in (5, 6) or identity[0] != "storage":
        raise unsupported("the pickle refers to something other than a tensor's storage")
    _, kind, key, _, length, *view = identity
    if expect(kind, Global, "a storage's type").name not in STORAGE_DTYPES or any(view):
        raise unsupported(f"tensors in a {kind} are not supported")
    dtype = _dtypes.named(STORAGE_DTYPES[kind.name])
    nbytes = expect_count(length, "a storage's length") * dtype.itemsize
    return Storage(expect(key, str, "a storage's key"), dtype, nbytes)


def _view(storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any, flags: Any) -> Any:
    expect(storage, Storage, "a tensor's storage")
    signs = tuple(
        key for key, is_set in expect(flags or {}, dict, "its metadata").items() if is_set
    )
    view = TensorView(
        storage,
        storage.dtype if dtype is None else dtype_of(dtype),
        expect_count(offset, "a tensor's offset"),
        as_shape(expect_counts(shape, "a tensor's shape")),
        expect_counts(strides, "a tensor's strides"),
        is_fp4=is_fp4(dtype),
        signs=signs,
    )
    if signs and (view.dtype.kind == "b" or not all(each in ("conj", "neg") for each in signs)):
        raise unsupported(f"a {view.dtype} tensor has the marks {signs!r:.80}")
    if len(view.shape) != len(view.strides):
        raise malformed(f"a tensor has shape {view.shape} and strides {view.strides}")
    nbytes = math.prod(view.shape) * view.dtype.itemsize
    last = view.offset + sum([(n - 1) * s for n, s in zip(view.shape, view.strides, strict=True)])
    if nbytes and (last + 1) * view.dtype.itemsize > storage.nbytes:
        raise malformed(f"a tensor of shape {view.shape} reaches past the end of its storage")
    if nbytes > storage.nbytes + _MOST_EXPANSION_BYTES:
        raise unsupported(
            f"a tensor of shape {view.shape} is an expanded view of {storage.nbytes:,} bytes;"
            " save its contiguous()"
        )
    return view


def _tensor_v2(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = None,
    hooks: Any = None,
    flags: Any = None,
) -> Any:
    return _view(storage, offset, shape, strides, None, flags)


def _tensor_v3(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any,
    hooks: Any,
    dtype: Any,
    flags: Any = None,
) -> Any:
    return _view(storage, offset, shape, strides, dtype, flags)


def _parameter(data: Any, requires_grad: Any, hooks: Any, attributes: Any = None) -> Any:
    return replace(expect(data, TensorView, "a parameter's data"), trainable=bool(requires_grad))


def _tensor_with_attributes(function: Any, kind: Any, args: Any, attributes: Any) -> Any:
    builder = _TENSORS.get(str(expect(function, Global, "a tensor's builder")))
    is_own = not expect(kind, Global, "a class").module.startswith("torch.distributed.")
    is_sharded = not is_own and kind.name in ("DTensor", "ShardedTensor")
    if str(function) == _WRAPPER and (is_sharded or (is_own and _holds_tensors(attributes))):
        _, dtype, shape, *_ = expect(args, tuple, "a tensor's arguments")
        extents = as_shape(expect_counts(shape, "a tensor's shape"))
        return (ShardedView if is_sharded else SubclassView)(
            kind, dtype_of(dtype), extents, attributes
        )
    if builder is None:
        raise unsupported(
            f"it holds a {kind}, which is not a plain tensor;"
            " save full tensors, or use torch.distributed.checkpoint"
        )
    return builder(*expect(args, tuple, "a tensor's arguments"))


def _holds_tensors(attributes: Any) -> bool:
    return (
        isinstance(attributes, dict)
        and all(isinstance(name, str) and name.isidentifier() for name in attributes)
        and any(isinstance(each, TensorView | SubclassView) for each in attributes.values())
    )


def _dict(pairs: Any = ()) -> dict[Any, Any]:
    items = pairs.items() if isinstance(pairs, dict) else pairs
    return {checked_key(key): value for key, value in items}


def _reconstructed(kind: Any, base: Any, content: Any) -> Instance:
    """Protocol 1 makes an object so. The result is that of the later protocols."""
    made = Instance(expect(kind, Global, "a class"))
    if isinstance(content, dict):
        made.entries.update(content)
    elif isinstance(content, list):
        made.items.extend(content)
    elif content is not None:
        made.args = content if isinstance(content, tuple) else (content,)
    return made


def _encode(text: Any, encoding: Any) -> bytes:
    if encoding != "latin1":
        raise TypeError
    return expect(text, str, "what the pickle encodes").encode("latin1")


def _bytes(data: Any = b"") -> bytes:
    return expect(data, bytes, "the content of bytes")


def _list(items: Any = ()) -> list[Any]:
    return list(items)


_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_TENSORS: Builders = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
}
BUILDERS: Builders = {
    **_TENSORS,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch.Size": lambda extents: expect(extents, tuple, "a size"),
    "collections.OrderedDict": _dict,
    "collections.Counter": _dict,
    "collections.defaultdict": lambda factory=None: {},
    "builtins.set": _list,
    "builtins.frozenset": _list,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "_codecs.encode": _encode,
    "copy_reg._reconstructor": _reconstructed,
}
