"""Implementations with one deliberate fault each. `python broken.py NAME` serves one of them."""

import hashlib
import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anyshard_conformance import oracle
from anyshard_conformance.content import elements
from anyshard_conformance.example import core_reader
from anyshard_conformance.reference import Reference, serve


class Broken(NamedTuple):
    level: str
    requirement: str  # The report has to blame this one.
    answer: object
    property: str | None  # One that random examples should fail as well.


BROKEN = {}
REFERENCE = Reference()


def broken(level, requirement, found_by=None):
    def register(answer):
        BROKEN[answer.__name__] = Broken(level, requirement, answer, found_by)

    return register


def edited_reader(name, requirement, *edits, found_by=None, source=None):
    """The example core reader, with a slip in its source."""
    source = source or Path(core_reader.__file__).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    module = {"__name__": name}
    exec(compile(source, name, "exec"), module)
    BROKEN[name] = Broken("core", requirement, module["answer"], found_by)


NO_INDEX_CRC = "crc32c(little_endian(payload)) != crcs[number]", "False"
edited_reader("no_crc_check", "CORE-4", NO_INDEX_CRC)
edited_reader("absent_chunk_read_as_zeros", "CORE-3", NO_INDEX_CRC)
edited_reader(
    "absent_object_read_as_zeros",
    "CORE-3",
    ("range(start // object_length, -(-stop // object_length))", "()"),
    NO_INDEX_CRC,
    found_by="damage-is-never-data",
)
edited_reader(
    "no_size_check", "CORE-3", ('file.stat().st_size != entry["objects"][number]', "False")
)
edited_reader("no_digest_check", "CORE-2", ("hashlib.sha256(data).hexdigest() != digest", "False"))
edited_reader("gaps_read_as_zeros", "CORE-5", ("not written.all()", "False"))
edited_reader("last_piece_wins", "CORE-5", ("written[positions].any()", "False"))
edited_reader("version_by_first_digit", "VER-1", ('startswith("1.")', 'startswith("1")'))
edited_reader("only_its_own_minor", "VER-3", ('startswith("1.")', 'startswith("1.0")'))
edited_reader("features_ignored", "VER-2", ('set(root["features"])', "set()"))
edited_reader(
    "aliases_ignored", "MOD-1", ('tensor.get("aliases", [])', "[]"), found_by="read-whole"
)
edited_reader("intervals_sorted", "LAY-11", ("stop in intervals:", "stop in sorted(intervals):"))
edited_reader(
    "flat_range_taken_from_zero",
    "LAY-11",
    ("[flat[0] : flat[1]]", "[: flat[1] - flat[0]]"),
    found_by="read-whole",
)
edited_reader("keys_not_checked", "CORE-9", ("not re.fullmatch(pattern, name)", "False"))
edited_reader(
    "scalar_given_a_dimension",
    "CORE-6",
    ("elements.reshape(shape)", "elements.reshape(shape or 1)"),
)
edited_reader(
    "newest_save_taken",
    "CORE-7",
    ('checked_name(root["save"], SAVE_ID)', 'max(path.name for path in location.glob("s*"))'),
)


def rewritten(tree, change):
    """A copy of a JSON tree, with `change` applied to each object in it."""
    if isinstance(tree, list):
        return [rewritten(item, change) for item in tree]
    if isinstance(tree, dict):
        return change({key: rewritten(value, change) for key, value in tree.items()})
    return tree


def misreading(step, change, request):
    """The reference, where it takes one kind of step to mean something else."""
    return REFERENCE(rewritten(request, lambda o: change(o) if o.get("step") == step else o))


def edit_documents(location, old, new):
    """Replace text in the manifest and the root, and mend the digest."""
    root = Path(location, "zarr.json")
    save = json.loads(root.read_bytes())["attributes"]["anyshard"]["save"]
    manifest = Path(location, save, "zarr.json")
    texts = manifest.read_bytes(), manifest.read_bytes().replace(old, new)
    manifest.write_bytes(texts[1])
    digests = (hashlib.sha256(text).hexdigest().encode() for text in texts)
    root.write_bytes(root.read_bytes().replace(*digests).replace(old, new))


def with_floats(reply, change):
    if reply.get("dtype") in ("float16", "float32", "float64"):
        array = np.frombuffer(bytes.fromhex(reply["data"]), reply["dtype"])
        with np.errstate(all="ignore"):
            reply["data"] = change(array).astype(array.dtype).tobytes().hex()
    return reply


@broken("core", "MOD-2", "read-whole")
def nan_canonicalised(request):
    return with_floats(REFERENCE(request), lambda array: np.where(np.isnan(array), np.nan, array))


@broken("core", "MOD-2")
def negative_zero_lost(request):
    return with_floats(REFERENCE(request), lambda array: np.where(array == 0, 0, array))


@broken("full", "LAY-7", "load-any-layout")
def off_by_one_at_an_uneven_tail(request):
    """The last element of a view is not loaded where an earlier rank's view is longer."""
    reply = REFERENCE(request)
    for number, array in enumerate(request["arrays"] if request["op"] == "load" else []):
        if "layout" in array and array["data"]:
            first = request | {"op": "read", "rank": 0, "name": array["name"]}
            if len(REFERENCE(first | {"layout": array["layout"]})["data"]) > len(array["data"]):
                reply["arrays"][number] = reply["arrays"][number][:-2] + array["data"][-2:]
    return reply


@broken("full", "LAY-7", "load-any-layout")
def balanced_taken_for_ceil(request):
    def change(step):
        return step | {"rule": "ceil"} if step.get("rule") == "balanced" else step

    return misreading("split", change, request)


@broken("full", "LAY-7")
def sections_in_the_wrong_order(request):
    def change(step):
        sections = step.get("sections")
        return step | {"sections": sections[::-1]} if isinstance(sections, list) else step

    return misreading("split", change, request)


@broken("full", "LAY-4", "load-any-layout")
def joined_axes_in_mesh_order(request):
    return misreading("split", lambda step: step | {"axis": sorted(step["axis"])}, request)


@broken("full", "LAY-8", "load-any-layout")
def alignment_ignored(request):
    return REFERENCE(rewritten(request, lambda o: o | {"align": 1} if "members" in o else o))


@broken("full", "READ-2", "load-any-layout")
def padding_left_dirty(request):
    reply = REFERENCE(request)
    if request["op"] == "load":
        for number, array in enumerate(request["arrays"]):
            if "layout" in array and array["data"]:
                whole = REFERENCE({"op": "read", "path": request["path"], "name": array["name"]})
                held = oracle.view(whole["shape"], array["layout"], request["rank"]).ravel()
                loaded = elements(array | {"data": reply["arrays"][number]})
                reply["arrays"][number] = (
                    np.where(held < 0, elements(array), loaded).tobytes().hex()
                )
    return reply


@broken("full", "READ-3")
def loads_before_it_has_checked(request):
    if request["op"] != "load":
        return REFERENCE(request)
    replies = [REFERENCE(request | {"arrays": [array]}) for array in request["arrays"]]
    return replies[-1] | {"arrays": [reply["arrays"][0] for reply in replies]}


@broken("full", "MOD-7", "load-any-layout")
def tuples_and_keys_as_in_json(request):
    def change(tree):
        if tree.keys() == {"map"}:
            return {"map": [[str(key), value] for key, value in tree["map"]]}
        return tree["tuple"] if tree.keys() == {"tuple"} else tree

    return rewritten(REFERENCE(request), change)


@broken("full", "READ-5")
def rank_values_dealt_out_silently(request):
    return REFERENCE(request | {"world_size": 3} if request["op"] == "rank_values" else request)


@broken("full", "READ-1")
def validates_only_the_manifest(request):
    return REFERENCE(request | {"op": "describe"} if request["op"] == "validate" else request)


@broken("full", "READ-4")
def one_code_for_everything(request):
    reply = REFERENCE(request)
    return reply | {"code": "corrupt"} if "code" in reply else reply


@broken("writer", "MOD-6", "write-once")
def step_count_through_float32(request):
    def change(tree):
        is_count = isinstance(tree.get("step"), int)
        return tree | {"step": int(np.float32(tree["step"]))} if is_count else tree

    return REFERENCE(rewritten(request, change))


@broken("writer", "MOD-9")
def padding_taken_for_data(request):
    """A padded vocabulary is saved with its padded shape."""
    if request["op"] == "save_part":
        request = json.loads(json.dumps(request))
        for array, tensor in zip(request["arrays"], request["tensors"], strict=False):
            if [step["step"] for step in array.get("layout", {}).get("steps", [])] == [
                "pad",
                "split",
            ]:
                tensor["shape"][0] += -tensor["shape"][0] % request["world_size"]
    return REFERENCE(request)


@broken("writer", "WRI-3")
def trained_padding_dropped(request):
    return REFERENCE(request | {"discard_padding": True})


@broken("writer", "MOD-1", "write-once")
def ties_dropped(request):
    return REFERENCE(rewritten(request, lambda o: o | {"aliases": []} if "aliases" in o else o))


@broken("writer", "COM-2")
def shared_values_taken_from_rank_0(request):
    return REFERENCE(request | {"values": {}} if request.get("rank") else request)


@broken("writer", "COM-8", "lifecycle")
def always_overwrites(request):
    return REFERENCE(request | {"overwrite": True})


@broken("writer", "WRI-6", "lifecycle")
def second_writer_replaces_the_first(request):
    if request["op"] == "save_part":
        folder = Path(request["path"], request["save"], f"rank-{request['rank']:05d}")
        shutil.rmtree(folder, ignore_errors=True)
    return REFERENCE(request)


@broken("writer", "GC-1")
def gc_takes_whatever_the_root_does_not_name(request):
    if request["op"] != "gc":
        return REFERENCE(request)
    root = Path(request["path"], "zarr.json")
    for folder in Path(request["path"]).glob("s*"):
        if not root.exists() or f'"{folder.name}"' not in root.read_text():
            shutil.rmtree(folder)
    return {"status": "accepted"}


@broken("writer", "DOC-4")
def compression_not_announced(request):
    reply = REFERENCE(request)
    if request["op"] == "commit":
        root = Path(request["path"], "zarr.json")
        root.write_text(root.read_text().replace('"compression"', ""))
    return reply


@broken("resharder", "RES-2", "there-and-back")
def copies_without_resharding(request):
    if request["op"] != "reshard":
        return REFERENCE(request)
    shutil.copytree(request["path"], request["destination"], dirs_exist_ok=True)
    return {"status": "accepted"}


@broken("resharder", "RES-3", "steps-follow-the-mesh")
def guesses_instead_of_refusing(request):
    return REFERENCE({"rebalance": True, "rule": "ceil", "align": 1} | request)


@broken("resharder", "RES-1", "by-way-of")
def trainability_lost(request):
    reply = REFERENCE(request)
    if request["op"] == "reshard" and reply["status"] == "accepted":
        edit_documents(request["destination"], b'"trainable"', b'"other"')
    return reply


if __name__ == "__main__":
    serve(BROKEN[sys.argv[1]].answer)
