"""The example core reader with patches added, and the slips that such a reader invites."""

from pathlib import Path

from broken import REFERENCE, broken, edit_documents, edited_reader

from anyshard_conformance import oracle
from anyshard_conformance.content import elements, stored_pieces, xor
from anyshard_conformance.decoder import decode
from anyshard_conformance.example import core_reader

WITH_PATCHES = """
FEATURES += ["base", "patch"]
read_stored = read_tensor


def read_tensor(location, name, depth=0):
    tensor = find_tensor(manifest := read_manifest(location), name)
    if "layout" in tensor and not (tensor.get("patch") and has_patches(location)):
        return read_stored(location, name)
    pin = manifest["base"]
    if "locator" not in pin or not (location / pin["locator"] / "zarr.json").is_file():
        raise Refusal("base_mismatch", f"{location}: its base is absent")
    base = (location / pin["locator"]).resolve()
    if read_root(base)["manifest_sha256"] != pin["manifest_sha256"]:
        raise Refusal("base_mismatch", f"{base} has another digest")
    kinds = {x["name"]: (x["shape"], x["dtype"]) for x in read_manifest(base)["tensors"]}
    if kinds.get(tensor["name"]) != (tensor["shape"], tensor["dtype"]):
        raise Refusal("base_mismatch", f"{base} lacks {name}")
    dtype, below = read_tensor(base, tensor["name"], depth + 1)
    if "layout" not in tensor:
        return dtype, below
    old, patch = (x.ravel().view("u1") for x in (below, read_stored(location, name)[1]))
    return dtype, (old ^ patch).view(below.dtype).reshape(below.shape)


def read_manifest(location):
    root = read_root(location)
    return read_document(location / checked_name(root["save"], SAVE_ID), root["manifest_sha256"])


def has_patches(location):
    return "patch" in read_root(location)["features"]
"""
SOURCE = Path(core_reader.__file__).read_text() + WITH_PATCHES


def chain_reader():
    """It has no fault, so each slip below is the only one of its reader."""
    module = {"__name__": "chain_reader"}
    exec(SOURCE, module)
    return module["answer"]


def slip(name, requirement, *edits, found_by=None):
    edited_reader(name, requirement, *edits, found_by=found_by, source=SOURCE)


slip("patch_ignored", "MOD-13", ('tensor.get("patch") and', "False and"))
slip("patch_added", "MOD-13", ("old ^ patch", "old + patch"), found_by="read-a-chain")
slip("patch_overlaid", "MOD-13", ("old ^ patch", "np.where(patch, patch, old)"))
slip(
    "stops_after_one_link",
    "READ-8",
    ('tensor.get("patch") and', 'not depth and "patch" in tensor and'),
)
slip("false_taken_for_a_patch", "MOD-13", ('tensor.get("patch") and', '"patch" in tensor and'))
slip("patch_of_first_version", "DOC-5", (" and has_patches(location)", ""))
slip("base_asked_for_the_alias", "MOD-13", ('base, tensor["name"], depth', "base, name, depth"))
slip(
    "lower_digests_unchecked",
    "READ-8",
    ("if read_root(base)[", "if not depth and read_root(base)["),
)
slip("lower_shapes_unchecked", "READ-8", ("if kinds.get(", "if not depth and kinds.get("))
slip(
    "links_taken_for_siblings",
    "READ-8",
    ('(location / pin["locator"]).resolve()', 'location.parent / Path(pin["locator"]).name'),
)
slip(
    "damage_taken_for_no_change",
    "READ-8",
    ("range(start // object_length, -(-stop // object_length))", "()"),
    ("crc32c(little_endian(payload)) != crcs[number]", "False"),
    ('raise Refusal("corrupt", f"{folder}: {error}") from error', "found = payloads"),
    found_by="damage-in-a-chain",
)


def in_stored_order(tensor):
    regions = [region for _, region in sorted(stored_pieces(tensor), key=lambda each: each[0])]
    return [at for region in regions for at in oracle.region_view(tensor["shape"], region)]


@broken("core", "MOD-13")
def patch_in_the_base_s_layout(request):
    """It takes the XOR of the pieces as they are stored, and puts that where the base's lie."""
    reply = REFERENCE(request)
    if "data" not in reply or not (top := decode(Path(request["path"]), schemas=False))["base"]:
        return reply
    base = decode(Path(request["path"], top["base"]["locator"]), schemas=False)
    ours, theirs = ({x["name"]: x for x in each["tensors"]} for each in (top, base))
    ours, theirs = ours.get(request["name"], {}), theirs.get(request["name"], {})
    if ours.get("patch") and ours["data"] and "layout" in theirs:
        new, old = (elements(x).view("u1").reshape(len(elements(x)), -1) for x in (ours, theirs))
        wrong = old.copy()
        wrong[in_stored_order(theirs)] ^= (new ^ old)[in_stored_order(ours)]
        reply["data"] = wrong.tobytes().hex()
    return reply


@broken("full", "MOD-13", "load-a-chain")
def patch_applied_to_the_caller_s_array(request):
    """It takes for granted that an array which it loads into holds the step before."""
    reply = REFERENCE(request)
    if request["op"] == "load" and '"patch"' in Path(request["path"], "zarr.json").read_text():
        pairs = zip(reply["arrays"], request["arrays"], strict=True)
        reply["arrays"] = [xor(loaded, given["data"]) for loaded, given in pairs]
    return reply


@broken("full", "READ-8")
def validates_only_the_first_base(request):
    reply = REFERENCE(request)
    is_lower = request["op"] == "validate" and "step-0" in reply.get("message", "")
    return {"status": "accepted"} if is_lower else reply


def rewriting_the_commit(request, old, new):
    reply = REFERENCE(request)
    if request["op"] == "commit" and reply["status"] == "accepted":
        edit_documents(request["path"], old, new)
    return reply


@broken("writer", "COM-15")
def depth_always_one(request):
    return rewriting_the_commit(request, b'"depth":2', b'"depth":1')


@broken("writer", "COM-15")
def commit_drops_the_field(request):
    return rewriting_the_commit(request, b'"patch":true', b'"patch":false')


@broken("writer", "COM-15")
def unchanged_taken_for_frozen(request):
    return rewriting_the_commit(request, b'"trainable":true', b'"trainable":false')


@broken("writer", "VER-4")
def always_writes_its_own_version(request):
    return rewriting_the_commit(request, b'"version":"1.0"', b'"version":"1.1"')


@broken("resharder", "RES-5", "reshard-a-chain")
def reshards_the_patch_as_the_tensor(request):
    if request["op"] == "reshard":
        edit_documents(request["path"], b'"patch":true', b'"patch":false')
    return REFERENCE(request)
