"""The properties. Each example is an ordinary case, so a failure can be written and replayed."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from hypothesis import assume
from hypothesis import strategies as st

from anyshard_conformance import oracle, steps
from anyshard_conformance.cases import Case
from anyshard_conformance.chains import encode_chain, pinned_by
from anyshard_conformance.content import entry, inherited
from anyshard_conformance.encoder import Files, base_pin, encode, under
from anyshard_conformance.oracle import Json
from anyshard_conformance.resizing import resized
from anyshard_conformance.steps import PATH
from anyshard_conformance.strategies import (
    chains,
    contents,
    placed,
    regions,
    storages,
    write_hints,
)
from anyshard_conformance.strategies.choices import between, one_in, pick, several
from anyshard_conformance.strategies.contents import following
from anyshard_conformance.strategies.layouts import WORLD_SIZES, mesh_over

Example = tuple[Files, list[Json]]
Features = Collection[str]
Drawing = Callable[[st.DrawFn, Features], Example]


@dataclass(frozen=True)
class Property:
    """A rule that random examples have to satisfy.

    Attributes:
        heading: a case with no files or steps, which gives the name, level and requirements.
        share: its weight when a number of examples is shared out.
        example: draws one, given the features that the implementation has. None for the
            stateful property, which draws each step after the one before.
    """

    heading: Case
    share: int
    example: Drawing | None


PROPERTIES: list[Property] = []


def _property(
    level: str, share: int, requirements: str, features: str = ""
) -> Callable[[Drawing], None]:
    def register(example: Drawing) -> None:
        name = f"property/{example.__name__.replace('_', '-')}"
        description = example.__doc__ or name
        heading = Case(name, description, level, requirements.split(), features=features.split())
        PROPERTIES.append(Property(heading, share, example))

    return register


@_property("core", 4, "CORE-6 MOD-2 LAY-11 IDX-1 ARR-1")
def read_whole(draw: st.DrawFn, features: Features) -> Example:
    """Every tensor reads back bit for bit, by each of its names."""
    content = draw(contents())
    content, files = _stored(draw, content, features)
    return files, steps.read_all(content)


@_property("core", 3, "CORE-2 CORE-3 CORE-4")
def damage_is_never_data(draw: st.DrawFn, features: Features) -> Example:
    """After damage to any one file below the root, a read gives the saved bits or an error."""
    content, files = _stored(draw, draw(contents()), set(features) - {"base"})
    return _damaged(draw, content, files)


@_property("full", 8, "READ-2 READ-4 CORE-6 MOD-7 LAY-3 LAY-7")
def load_any_layout(draw: st.DrawFn, features: Features) -> Example:
    """Each rank of any layout loads just the oracle's elements, with zeros in the padding."""
    return _loaded(draw, *_stored(draw, draw(contents()), features))


@_property("split-writer", 4, "MOD-9 IDX-3 WRI-4 WRI-5 ARR-2 ARR-3 DOC-3")
def write_splits(draw: st.DrawFn, features: Features) -> Example:
    """Tensors that are replicated, or cut by rows as FSDP does, are each stored once."""
    return _saved(draw, draw(contents(splits_only=True)))


@_property("writer", 4, "MOD-9 IDX-3 WRI-4 WRI-5 ARR-2 ARR-3 DOC-3")
def write_once(draw: st.DrawFn, features: Features) -> Example:
    """Ranks that save in any order store each element once, where the oracle says."""
    return _saved(draw, draw(contents()))


@_property("resharder", 2, "RES-1 RES-4 MOD-9 IDX-3")
def there_and_back(draw: st.DrawFn, features: Features) -> Example:
    """Resharding from A to B and back gives A."""
    a, files = _stored(draw, draw(contents(explicit=False)), features)
    b = following(a, draw(placed(a, explicit=False)))
    hop = functools.partial(_hop, draw(write_hints()))
    return files, [*hop(b, PATH, "b"), *hop(following(b, a), "b", "a")]


@_property("resharder", 1, "RES-1 RES-4 MOD-9 IDX-3")
def by_way_of(draw: st.DrawFn, features: Features) -> Example:
    """Resharding from A to C gives the same by way of B as it does directly."""
    a, files = _stored(draw, draw(contents()), features)
    b = following(a, draw(placed(a, explicit=False)))
    c = following(b, draw(placed(a, explicit=False)))
    hop = functools.partial(_hop, draw(write_hints()))
    return files, [*hop(b, PATH, "b"), *hop(c, "b", "c"), *hop(c, PATH, "c-directly")]


@_property("resharder", 3, "RES-2 RES-3 LAY-7")
def steps_follow_the_mesh(draw: st.DrawFn, features: Features) -> Example:
    """On a new mesh, tensors keep their steps, or the reshard is refused for the right reason."""
    is_plain = not one_in(draw, 4)
    content, files = _stored(
        draw, draw(contents(explicit=not is_plain, mixed=not is_plain)), features
    )
    found = [tensor["layout"].get("mesh") for tensor in content["tensors"] if "layout" in tensor]
    everyone = list(range(content["world_size"]))  # RES-3 leaves such a mesh to the resharder.
    assume(all(mesh.get("ranks") != everyone for mesh in found if mesh))
    names = {axis["name"] for mesh in found if mesh for axis in mesh["axes"]} | {"dp"}
    kept = several(draw, sorted(names), len(names) - (len(names) > 1 and one_in(draw, 8)))
    mesh = mesh_over(draw, kept, pick(draw, WORLD_SIZES))
    choices: Json = {"rule": "balanced", "align": 2} if one_in(draw, 2) else {}
    target, codes = resized(content, mesh, **choices)
    size = len(oracle.ranks_of(mesh))
    step = steps.request("reshard", destination="b", world_size=size, mesh=mesh, **choices)
    if codes:
        return files, [steps.rejected(step, *codes), steps.inspect(None, "b")]
    return files, [step, steps.inspect(target, "b")]


@_property("core", 2, "MOD-13 READ-8", "base patch")
def read_a_chain(draw: st.DrawFn, features: Features) -> Example:
    """Whole, patched and inherited tensors read back bit for bit, whatever each link's layout."""
    content, files = _chain(draw, features)
    return files, steps.read_all(content)


@_property("core", 1, "READ-8 CORE-2 CORE-3 CORE-4", "base patch")
def damage_in_a_chain(draw: st.DrawFn, features: Features) -> Example:
    """After damage to any one link below its root, a read gives the saved bits or an error."""
    return _damaged(draw, *_chain(draw, features), "base_mismatch")


@_property("full", 2, "MOD-13 READ-8 READ-2", "base patch")
def load_a_chain(draw: st.DrawFn, features: Features) -> Example:
    """A chain loads into any layout, which need not be that of any link."""
    return _loaded(draw, *_chain(draw, features))


@_property("resharder", 1, "RES-5 MOD-13 VER-4", "base patch")
def reshard_a_chain(draw: st.DrawFn, features: Features) -> Example:
    """A resharded chain has the same bits, and stands alone or has the same base."""
    content, files = _chain(draw, features)
    whole = [entry(tensor) | {"data": tensor["data"]} for tensor in content["tensors"]]
    target = draw(placed(content | {"tensors": whole}, explicit=False))
    step = steps.reshard(target, PATH, "b", hints=draw(write_hints()))
    # State may follow its parameter (RES-2), which may lie as the resharder has chosen.
    pairs = zip(whole, target["tensors"], strict=True)
    result = target | {"tensors": [free if "parameter" in free else laid for free, laid in pairs]}
    return files, [step, steps.inspect(result, "b", alone_or_on=pinned_by(files))]


def _chain(draw: st.DrawFn, features: Features) -> tuple[Json, Files]:
    links = draw(chains(compression="compression" in features))
    return links[-1].content, encode_chain(*links)


def _damaged(draw: st.DrawFn, content: Json, files: Files, *codes: str) -> Example:
    keys = [key for key in reversed(files) if "/rank-" in key or key.endswith("/s1/zarr.json")]
    objects = [key for key in keys if "/c." in key]
    key = pick(draw, objects if objects and not one_in(draw, 3) else keys)
    data, at = files[key], between(draw, 0, len(files[key]) - 1)
    match pick(draw, ("flip", "flip", "truncate", "remove", "swap")):
        case "flip":
            files[key] = data[:at] + bytes([data[at] ^ 1 << between(draw, 0, 7)]) + data[at + 1 :]
        case "truncate":
            files[key] = data[:at]
        case "remove":
            del files[key]
        case "swap":
            other = pick(draw, [each for each in keys if len(files[each]) == len(data)])
            files[key], files[other] = files[other], data
    either = {"rejected": ["corrupt", "missing_object", *codes]}
    return files, [step | either for step in steps.read_all(content)]


def _loaded(draw: st.DrawFn, content: Json, files: Files) -> Example:
    tensors = [entry(tensor) | {"data": tensor["data"]} for tensor in content["tensors"]]
    target = draw(placed({"tensors": tensors}))
    taken = [*steps.load_all(target, flat=not one_in(draw, 4)), steps.describe(content)]
    tensor, rank = pick(draw, target["tensors"]), between(draw, 0, target["world_size"] - 1)
    if "mesh" in tensor["layout"]:
        taken.append(steps.read_view(tensor, tensor["layout"], rank))
    if one_in(draw, 3):
        layout = {"regions": [{"rank": 0} | draw(regions(tensor["shape"]))]}
        taken += [
            steps.load({"tensors": [tensor | {"layout": layout}]}, 0),
            steps.request("validate"),
        ]
    return files, taken


def _saved(draw: st.DrawFn, content: Json) -> Example:
    parts = steps.save_parts(content, flat=not one_in(draw, 4), hints=draw(write_hints()))
    parts = several(draw, parts, len(parts)) if one_in(draw, 4) else parts
    return {}, [*parts, steps.commit(), steps.inspect(content, replica_crcs=True)]


def _hop(hints: Json, target: Json, path: str, destination: str) -> list[Json]:
    return [
        steps.reshard(target, path, destination, hints=hints),
        steps.inspect(target, destination),
    ]


def _stored(draw: st.DrawFn, content: Json, features: Features) -> tuple[Json, Files]:
    """The content as the suite writes it: now and then as a delta, which changes the content."""
    storage = draw(storages(compression="compression" in features))
    if "base" not in features or not one_in(draw, 8):
        return content, under(PATH, encode(content, storage))
    frozen = pick(draw, content["tensors"])
    base = encode({"world_size": content["world_size"], "tensors": [frozen]}, storage)
    tensors = [inherited(tensor) if tensor is frozen else tensor for tensor in content["tensors"]]
    delta = content | {"tensors": tensors}
    return delta, under(PATH, encode(delta, storage, base=base_pin(base))) | under("base", base)
