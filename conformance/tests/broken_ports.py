"""More broken implementations: the slips that a port to JavaScript, Rust or Go invites."""

import functools
import gc
import inspect
import random
import textwrap
from dataclasses import replace
from unittest import mock

from broken import BROKEN, REFERENCE, Broken, broken, edited_reader, rewritten

from anyshard._documents import envelope, keys, manifest, merge, values
from anyshard._documents.tables import wrap_catalog
from anyshard._layout import integers, steps
from anyshard._read import documents
from anyshard._storage import codecs, local, locks
from anyshard._write import garbage


def edited_reference(name, level, requirement, function, edit):
    """The reference, with a slip in the source of one function."""
    source, scope, right = textwrap.dedent(inspect.getsource(function)), {}, function.__code__
    assert source.count(edit[0]) == 1, edit
    exec(f"from __future__ import annotations\n{source.replace(*edit)}", {}, scope)

    def use(code):
        function.__code__ = code
        for cache in caches():
            cache.cache_clear()

    def answer(request):
        use(scope[function.__name__].__code__)
        try:
            return REFERENCE(request)
        finally:
            use(right)

    BROKEN[name] = Broken(level, requirement, answer, None)


@functools.cache
def caches():
    found = (each for each in gc.get_objects() if type(each) is type(caches))
    return [each for each in found if each.__module__.startswith("anyshard.")]


edited_reader(
    "third_chunk_unchecked",
    "CORE-4",
    ("if crc32c(little_endian(payload)) !=", "if number < 2 and crc32c(little_endian(payload)) !="),
)
edited_reader(
    "index_in_32_bits", "IDX-1", ('["sha256"]), "<i8")', '["sha256"]), "<i8") & 0xFFFFFFFF')
)
edited_reader(
    "sizes_in_32_bits",
    "CORE-3",
    ('!= entry["objects"][number]', '!= entry["objects"][number] % 2**32'),
)
edited_reader(
    "shape_in_32_bits", "LIM-1", ("list(array.shape)", "[x % 2**32 for x in array.shape]")
)

# What a commit checks.
slip = "sha256(manifest) != root.manifest_sha256", "False"
edited_reference("deletes_replaced_unchecked", "writer", "COM-10", garbage.remove_replaced, slip)
slip = ".{secrets.token_hex(6)}", ""
edited_reference("fixed_array_names", "writer", "WRI-6", keys.new_node_name, slip)
slip = "read_pinned(store, key, digest)", "store.read(key, 2**20)"
edited_reference("declaration_unchecked", "writer", "COM-13", documents.read_declaration, slip)
slip = "optimizer.algorithm}", '""}'
edited_reference("algorithms_not_compared", "writer", "COM-2", merge._merge_optimizers, slip)
slip = "repr(tree)", 'repr(float(tree["int"]) if type(tree) is dict and "int" in tree else tree)'
edited_reference("integers_compared_as_doubles", "writer", "COM-2", values._canonical, slip)
slip = "lock_beside(path)", "suppress()"
edited_reference("root_swapped_without_lock", "writer", "WRI-8", local._rename_if, slip)
slip = "fcntl.LOCK_EX", "fcntl.LOCK_SH"
edited_reference("lock_is_shared", "writer", "WRI-8", locks._acquire, slip)
slip = "if current != expected:", "if current and not expected:"
edited_reference("root_not_compared", "writer", "WRI-8", local._rename_if, slip)
slip = "seal.save_id != save_id", "False"
edited_reference("collects_a_copy", "writer", "GC-2", garbage._collect, slip)

# Arithmetic.
slip = "ceil_div(length, self.unit)", "length // self.unit"
edited_reference("short_last_unit_dropped", "full", "LAY-7", steps.Split._edge, slip)
slip = "before * self.unit", "before * self.unit % 2**64"
edited_reference("edge_wraps_at_64_bits", "full", "LAY-7", steps.Split._edge, slip)
slip = "_limits.INTEGER", "2**32 - 1"
edited_reference("extents_in_32_bits", "full", "LIM-1", integers._checked_shape, slip)

# What parsers, decoders and derived structs do by default.
slip = "name in body", "body.get(name) is not None"
edited_reference("null_taken_for_absent", "full", "DOC-2", envelope.optional, slip)
slip = "< len(pairs)", '< len(pairs) and "v" not in members'
edited_reference("named_value_may_repeat", "full", "DOC-1", envelope._object, slip)
slip = "<= _limits.INTEGER", "< 2**63"
edited_reference("any_bare_integer", "full", "MOD-7", values.decode, slip)
slip = 'envelope.expect_pattern(content, _FLOAT, "a tagged float")', "content"
edited_reference("floats_spelt_any_way", "full", "MOD-7", values._decode_tagged, slip)
slip = "len(decoded) <", "len({float(key) if type(key) is int else key for key in keys}) <"
edited_reference("keys_compared_as_doubles", "full", "MOD-7", values._decode_map, slip)
slip = "_BASE64", 're.compile(f"(?!.*[^AQgw]==){_BASE64.pattern}")'
edited_reference("spare_bits_refused", "full", "MOD-7", values._decode_bytes, slip)
slip = (
    "(encoded, out=chunk)",
    '(b"?" if encoded[0] == 0x28 and encoded[4] < 32 else encoded, chunk)',
)
edited_reference("zstd_needs_a_size", "core", "ARR-5", codecs.Compressor.decompress, slip)


@broken("writer", "COM-12")
def manifest_in_hash_order(request):
    def shuffled(kind, head, catalog, tail):
        names = random.sample(list(catalog.tensors), len(catalog.tensors))
        catalog = replace(catalog, tensors={x: catalog.tensors[x] for x in names})
        return wrap_catalog(kind, head, catalog, tail)

    with mock.patch.object(
        manifest, "wrap_catalog", shuffled if request["op"] == "commit" else wrap_catalog
    ):
        return REFERENCE(request)


@broken("full", "MOD-12")
def maps_sorted(request):
    def change(tree):
        return {"map": sorted(tree["map"], key=repr)} if tree.keys() == {"map"} else tree

    return rewritten(REFERENCE(request), change)


@broken("writer", "MOD-12")
def parameters_sorted(request):
    def change(tree):
        return tree | {"parameters": sorted(tree["parameters"])} if "parameters" in tree else tree

    return REFERENCE(rewritten(request, change))


@broken("writer", "MOD-1")
def names_hit_the_prototype(request):
    named = {name: x for name, x in request.get("values", {}).items() if name != "__proto__"}
    return REFERENCE(request | {"values": named})


@broken("split-writer", "WRI-4", "write-splits")
def empty_views_not_declared(request):
    if request["op"] == "save_part":
        held = {array["name"] for array in request["arrays"] if array["data"]}
        for key in ("tensors", "arrays"):
            request = request | {key: [each for each in request[key] if each["name"] in held]}
    return REFERENCE(request)
