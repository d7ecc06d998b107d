"""ruda's records. This one table serves to recognise them, to read them and to write them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from anyshard._formats.importing.packed_source import FileBytes, PackedTensor
from anyshard._formats.ruda import patterns
from anyshard._formats.ruda.patterns import ID, ID_TEXT, ByGroup, ById, Each, Field, Lone
from anyshard._formats.ruda.wire import CODES, FLOATS, PACKED, parse_dtype
from anyshard._layout.integers import as_shape

# Records that are read, and written anew. Notes hold no tensors, and say something of parameters.
MODEL, DELTA, OPTIMIZER, GRADIENTS, NOTES = "model", "delta", "optimizer", "gradients", "notes"
# Records that are carried as bytes: the same on all ranks, dealt out again, or neither.
SHARED, SAMPLER, OPAQUE = CARRIED = "shared", "sampler", "opaque"
WRAPPER = "wrapper"  # It holds other records, in fields that name them.

ROLES = ("adamw", "muon")  # the groups of a Muon record, by its flag `use_muon`


@dataclass(frozen=True, eq=False)
class Container:
    name: str
    category: str
    pattern: Any

    @cached_property
    def fields(self) -> set[str]:
        return patterns.fields_in(self.pattern)

    @cached_property
    def is_flat(self) -> bool:
        """Only a record that gives a rank's place in a group says what is a shard."""
        return "world" in self.fields and "axis" not in self.fields


TABLE: dict[str, Container] = {}  # A value is the first of these whose outline it has.


def _row(name: str, category: str, pattern: Any = None) -> Container:
    return TABLE.setdefault(name, Container(name, category, pattern))


def _dtype(name: str, allowed: dict[str, str] = FLOATS) -> Field:
    return Field(name, (str,), partial(parse_dtype, allowed), CODES.__getitem__)


def _struct(**kinds: type | tuple[type, ...]) -> dict[str, Field]:
    return {k: Field(k, v if isinstance(v, tuple) else (v,)) for k, v in kinds.items()}


SHAPE = Field("shape", (tuple,), as_shape)  # of a tensor-parallel partition, if it is one
LOCAL_SHAPE, LENGTHS = replace(SHAPE, name="local_shape"), replace(SHAPE, name="lengths")
RANK, WORLD, AXIS, GROUP = (Field(name, (int,)) for name in ("rank", "world", "axis", "group"))
VALUE, EXACT, MASTER = (Field(name, (PackedTensor,)) for name in ("value", "exact", "master"))
DTYPE, ANY_DTYPE, WORKING = _dtype("dtype"), _dtype("dtype", FLOATS | PACKED), _dtype("working")
TRAINABLE, USE_MUON = Field("trainable", (bool,)), Field("use_muon", (bool,))
STATE, INNER = Field("state"), Field("inner", (dict,))
KEY, BASE_ID = Field("config_key", (str,)), Field("base_id", (str,))

_PARAMETER = [1, SHAPE, RANK, WORLD, DTYPE, TRAINABLE, {"id": ID_TEXT, "param": VALUE}]
_PACKED = Each([1, SHAPE, RANK, WORLD, ID, EXACT], is_packed=True, trainable=False)
_MODULE = [1, Each(_PARAMETER)]
_STORAGE = [1, Each([1, SHAPE, RANK, WORLD, ID, TRAINABLE, EXACT], is_packed=False), _PACKED]
_PLACEMENT = Each([ID, SHAPE, RANK, WORLD, DTYPE, TRAINABLE], is_listed=True)
_SIGNED = Each([ID, SHAPE, RANK, WORLD, ANY_DTYPE, TRAINABLE], is_listed=True)

PLAIN = _row("plain module record", MODEL)  # any tree of maps, lists, nil and Params
MODULE = _row("FullyShardedModuleParameterRecord", MODEL, _MODULE)
STORAGE = _row("FullyShardedStorageRecord", MODEL, _STORAGE)
_row("FullyShardedParameterRecord", MODEL, Lone(_PARAMETER))
_row("FullyShardedPackedParameterRecord", MODEL, Lone(_PACKED.row, **_PACKED.given))
MODULE_DELTA = _row("FullyShardedModuleDeltaRecord", DELTA, [1, BASE_ID, _PLACEMENT, _MODULE])
STORAGE_DELTA = _row("FullyShardedStorageDeltaRecord", DELTA, [1, BASE_ID, _SIGNED, _STORAGE])

_BUFFERS = Field("buffers", (tuple,), lambda codes: tuple(parse_dtype(FLOATS, x) for x in codes))
_ELEMENTWISE = [1, _PLACEMENT, ById(Each(STATE)), Each([ID, _BUFFERS])]
_ROUTES = Each([ID, GROUP])
_GROUPED = [1, _ELEMENTWISE, _ROUTES, Field("group_count", (int,))]
_ADAPTED = {"V1": Field("adapted", (dict,))}  # the state, under a key such as "Rank2"
_SEAT = {"rank": Field("job_rank", (int,)), "world_size": Field("job_size", (int,))}
_ZERO1 = [1, *_SEAT.values(), *_struct(owners=tuple, order=tuple).values(), ById(Each(_ADAPTED))]

ELEMENTWISE = _row("FullyShardedElementwiseRecord", OPTIMIZER, _ELEMENTWISE)
GROUPED = _row("FullyShardedGroupedElementwiseRecord", OPTIMIZER, _GROUPED)
ADAPTOR = _row("AdaptorRecord", OPTIMIZER, ById(Each(_ADAPTED)))
ADAPTORS = _row("GroupedOptimizerAdaptorRecord", OPTIMIZER, [1, _ROUTES, ByGroup(_ADAPTED)])
ZERO1 = _row("Zero1Record", OPTIMIZER, _ZERO1)

_MANIFEST = Each([ID, LOCAL_SHAPE, USE_MUON, DTYPE], is_listed=True)
_MUON_STATES, _ADAMW_STATES = (ById(Each(_ADAPTED, use_muon=flag)) for flag in (True, False))
_FLAT, _SPLIT = [1, RANK, WORLD, {"shape": SHAPE}, WORKING], [1, RANK, AXIS, LENGTHS, SHAPE]
_FLAT_MUON = [
    *(1, KEY, Each([ID, Field("length", (int,)), TRAINABLE, DTYPE], is_listed=True)),
    Each([ID, SHAPE, RANK, WORLD, USE_MUON]),
    ById(
        Each([WORKING, None, None, [MASTER, [*_FLAT, INNER]], None], use_muon=True),
        Each([WORKING, None, None, [MASTER, None], None], use_muon=True),
        Each([WORKING, [*_FLAT, STATE], None, None, None], use_muon=True),
        Each([WORKING, None, None, None, [MASTER, INNER]], use_muon=False),
        Each([WORKING, None, None, None, [MASTER, None]], use_muon=False),
        Each([WORKING, None, replace(STATE, kinds=(dict,)), None, None], use_muon=False),
    ),
]
_SPLIT_STATES = [MASTER, [*_SPLIT, INNER]], [MASTER, None], [*_SPLIT, STATE]
_SPLIT_MUON = [1, KEY, _MANIFEST, Each([ID, RANK, WORLD, {"axis": AXIS, "lengths": LENGTHS}])]
_SPLIT_MUON += [ById(*(Each(row, use_muon=True) for row in _SPLIT_STATES)), _ADAMW_STATES]

_row("FullyShardedMuonAdamWRecord", OPTIMIZER, _FLAT_MUON)
_row("MuonAdamWRecord", OPTIMIZER, [1, KEY, _MANIFEST, _MUON_STATES, _ADAMW_STATES])
_row("MuonShardedAdamWRecord", OPTIMIZER, _SPLIT_MUON)  # with fp32 masters or without

_GRADIENTS = {"gradients": Each([ID, _dtype("real"), replace(VALUE, name="gradient")])}
_HEAD = {"dtype": _dtype("window_dtype", {"F32": "float32", "F64": "float64"})}
_WINDOW = _HEAD | _struct(loss_scale=(float, int), global_count=int, microbatches=int)
_LOCAL_WINDOW = _HEAD | _struct(loss_scale=float, total_weight=float, microbatches=int)
_REDUCED, _WEIGHT = [1, _GRADIENTS, _WINDOW, _PLACEMENT], replace(VALUE, name="weight")
_CONTRACT = {"state": _WINDOW, "placement": _PLACEMENT}
_ENTRIES = {"entries": Each([ID, LOCAL_SHAPE, DTYPE], trainable=True)}
_DTYPES = {"entries": Each([ID, TRAINABLE, DTYPE])}

REDUCED = _row("FullyShardedGradientsRecord", GRADIENTS, _REDUCED)
WEIGHTED = _row("FullyShardedWeightedGradientsRecord", GRADIENTS, [_REDUCED, _WEIGHT])
BARE_GRADIENTS = _row("record of gradients", GRADIENTS, _GRADIENTS)
LOCAL_WINDOW = _row("unsharded window", NOTES, _LOCAL_WINDOW)
_row("accumulation contract", NOTES, _CONTRACT)
_row("weighted accumulation contract", NOTES, [_CONTRACT, _WEIGHT])
_row("list of trainable parameters", NOTES, _ENTRIES)
PLACEMENTS = _row("list of placements", NOTES, Each([ID, SHAPE, RANK, WORLD]))
DTYPE_RECORD = _row("ModuleDTypeRecord", NOTES, _DTYPES)

_ANY, _TEXT, _MODEL = Field(""), Field("", (str,)), Field("model")
_TRAINING = [Field("optimizer"), Field("scheduler"), _GRADIENTS, Field("user")]
_LORA = [[1, _TEXT, _ANY, _ANY, _ANY], Field("adapter_a"), Field("adapter_b"), _DTYPES]
_OWNERS = Each(_struct(layer=int, prefix=tuple, rank=int))
_BATCHES = {"version": 1, "sampler": Field("sampler"), "lengths": _ANY, "options": _ANY}
_SOURCE = {"version": 1} | _struct(source_id=str, source_length=int, epoch=int, epoch_size=int)
_SOURCE |= _struct(shuffle_seed=(int, type(None)), tail=str)
_SAMPLER = _struct(carried_consumed=int, scope_size=int, indices=(tuple, FileBytes), committed=int)

_row("ModelStateTrainingRecord", WRAPPER, [1, _MODEL, _ENTRIES, *_TRAINING])  # or ModelGroup
_row("TrainingRecord", WRAPPER, [_MODEL, *_TRAINING])
_row("LoRAAdapterRecord", WRAPPER, _LORA)
_row("expert-owned record", WRAPPER, [1, _TEXT, _ANY, _OWNERS, _MODEL])
_row("TokenBatchState", WRAPPER, _BATCHES)
SCHEDULER = _row("scheduler", SHARED, {"schedulers": Field("", (tuple,))})
SETTING = _row("setting", SHARED)
_row("ConsolidatedSamplerState", SHARED, _SOURCE | {"remaining": _ANY})
_row("SamplerState", SAMPLER, _SOURCE | _SEAT | _SAMPLER)
EXPERTS = _row("list of expert owners", OPAQUE, _OWNERS)
_row("Zero2Record", OPAQUE, [*_ZERO1[:4], Each([ID, _ANY])])
_row("L-BFGS state", OPAQUE, dict.fromkeys(("history_s", "history_y", "g_iter"), _ANY))
QUANTIZED = _row("module with quantized or reparameterized weights", OPAQUE)
UNJOINED = _row("record that does not join with those of other ranks", OPAQUE)
UNKNOWN = _row("part that anyshard does not know", OPAQUE)
