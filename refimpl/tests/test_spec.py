"""The spec, the schemas and the code say the same."""

import copy
import json
import re
from collections import Counter

import numpy as np
import pytest
import tensorstore
import zarr
from jsonschema import Draft202012Validator

import anyshard
from anyshard import FlatBuffer, FlatShard, Layout, Mesh, Shard
from anyshard._documents.arrays import ArrayMetadata, check_index_metadata
from anyshard._documents.layouts import parse_step
from anyshard._documents.manifest import TOMBSTONE, Declaration, Manifest, Root
from anyshard._documents.part import Part
from anyshard._dtypes import NAMES
from anyshard._errors import Code
from anyshard_conformance.cases import unpack
from anyshard_conformance.content import inherited, patched
from anyshard_conformance.decoder import decode
from anyshard_conformance.encoder import base_pin, encode
from anyshard_conformance.example.core_reader import read_tensor
from anyshard_conformance.generate.kit import content, mesh, on, tensor
from support.helpers import (
    REPOSITORY,
    arange,
    assert_same,
    body_of,
    data_files,
    save_ranks,
    save_rows,
)
from support.schemas import SCHEMAS, validator

SPEC = "\n".join(file.read_text() for file in sorted((REPOSITORY / "spec").glob("*.md")))
BLOCKS = re.findall(r"^```json ?(\w*)\n(.*?)^```", SPEC, re.MULTILINE | re.DOTALL)
REQUIREMENT = r"[A-Z]{3,4}-[0-9]{1,2}"


@pytest.mark.parametrize("name", SCHEMAS)
def test_schemas_are_valid(name):
    Draft202012Validator.check_schema(SCHEMAS[name])


@pytest.mark.parametrize(
    ("kind", "text"), [block for block in BLOCKS if block[0] != "example"], ids=lambda v: v[:12]
)
def test_json_in_the_spec_satisfies_its_schema(kind, text):
    validator(kind).validate(json.loads(text))


@pytest.mark.parametrize(
    "example", [json.loads(text) for kind, text in BLOCKS if kind == "example"]
)
def test_worked_examples(path, example):
    mesh = Mesh(example["axes"])
    views = [np.array(view, float) for view in example["views"]]
    if "buffer" in example:
        members = example["members"]
        anyshard.save(
            path, {name: arange(*members[name]) + 100.0 * n + 1 for n, name in enumerate(members)}
        )
        buffer = FlatBuffer("b", mesh, members, **example["buffer"])
        targets = [{"flat": FlatShard(np.ones_like(view), buffer)} for view in views]
    else:
        for step in example["steps"]:
            validator("step").validate(step)
        anyshard.save(path, {"w": arange(*example["shape"]) + 1.0})
        layout = Layout(mesh, [parse_step(step, []) for step in example["steps"]])
        targets = [{"w": Shard(np.ones_like(view), layout=layout)} for view in views]
    for rank, (state, view) in enumerate(zip(targets, views, strict=True)):
        anyshard.open(path).load_into(state, rank=rank)
        assert_same(next(iter(state.values())).array, np.nan_to_num(view + 1))


def test_the_worked_bytes_are_the_ones_written(path):
    def block(name, pattern):
        text = re.search(rf"```text {name}\n(.*?)```", SPEC, re.DOTALL)[1]
        return " ".join(re.findall(pattern, text, re.MULTILINE))

    save_rows(path, {"w": arange(3, 3, dtype=np.uint8)}, 2, chunk_bytes=4)
    assert data_files(path)[0].read_bytes() == bytes.fromhex(
        block("object", r"^(?:[0-9A-F]{2} +)+")
    )
    (index,) = path.glob("*/rank-00000/index.*/c.0")
    assert np.fromfile(index, "<i8").tolist() == list(map(int, block("index", r"^[0-9 ]+").split()))


def test_the_worked_chain_reads_as_it_says(tmp_path):
    def data(words):
        return np.array([int(word, 16) for word in words.split()], "<u2").tobytes()

    rows = re.findall(r"^(step-\d) +(\w+) +stores (.*) and reads as (.*)$", SPEC, re.MULTILINE)
    assert len(rows) == 4
    base = None
    for depth, (folder, way, stored, elements) in enumerate(rows):
        w = tensor("w", [4], on(mesh(dp=1)), "bfloat16", data=data(stored).hex())
        held = {"whole": w, "patched": patched(w), "inherited": inherited(w)}[way]
        unpack(files := encode(content(1, held), base=base), tmp_path / folder)
        assert anyshard.open(tmp_path / folder).read("w").tobytes() == data(elements)
        base = base_pin(files, f"../{folder}") | {"depth": depth + 1}
    (shown,) = [json.loads(text) for _, text in BLOCKS if '"depth"' in text]
    validator("patch").validate(shown)
    assert (
        shown["attributes"]["anyshard"]["tensors"]
        == body_of(tmp_path / "step-3/s1/zarr.json")["tensors"]
    )


def test_the_whole_example_is_its_files_and_reads_as_it_says():
    folder, page = REPOSITORY / "spec/example", (REPOSITORY / "spec/example.md").read_text()
    shown = {}
    for key, kind, text in re.findall(r"\(example/(\S+)\)\n\n```\w+ (\w+)\n(.*?)```", page, re.S):
        words = re.sub("#.*", "", text)
        if kind == "integers":
            shown[key] = np.array(words.split(), "<i8").tobytes()
        else:
            shown[key] = bytes.fromhex(words) if kind == "bytes" else text.encode()
    (declaration,) = re.findall(r"\[declaration\]\(example/(\S+)\)", page)
    files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
    assert shown == {key: data for key, data in files.items() if key != declaration}
    declared, manifest = (body_of(folder / key) for key in (declaration, "s1/zarr.json"))
    differing = {key for key in declared | manifest if declared.get(key) != manifest.get(key)}
    assert differing == {"document", "save", "parts", "version", "features"}

    anyshard.verify(folder)
    decode(folder, replica_crcs=True)
    checkpoint = anyshard.open(folder)
    moment = "optimizer/w/exp_avg"
    assert checkpoint.read(moment).tolist() == [[11, 12], [13, 14]]
    assert read_tensor(folder, moment)[1].tolist() == [[11, 12], [13, 14]]
    buffer = checkpoint.tensors[moment].layout.steps[-1].buffer
    for slot, halves in (
        ("exp_avg", [11, 12, 13, 14, 15, 0]),
        ("exp_avg_sq", [21, 22, 23, 24, 25, 0]),
    ):
        for rank, half in enumerate(np.array(halves, np.float32).reshape(2, 3)):
            flat = FlatShard(np.ones(3, np.float32), buffer, slot=slot)
            checkpoint.load_into({"flat": flat}, rank=rank, partial=True)
            assert_same(flat.array, half)


@pytest.mark.parametrize("library", ["zarr", "tensorstore"])
def test_what_a_zarr_library_checks(path, library):
    def read():
        if library == "zarr":
            return zarr.open_array(file.parent, mode="r")[:].tolist()
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(file.parent)}}
        return tensorstore.open(spec).result().read().result().tolist()

    anyshard.save(path, {"w": np.array([1, 2, 3], np.uint8)}, chunk_bytes=2)
    (file,) = data_files(path)
    good = file.read_bytes()
    file.write_bytes(b"\0" + good[1:])
    with pytest.raises(ValueError, match=r"hecksum|Digest mismatch"):
        read()
    file.write_bytes(good[6:12] + good[:6] + good[12:])
    assert read() == [3, 0, 1]
    file.unlink()
    assert read() == [0, 0, 0]


def test_requirement_ids_are_unique_and_the_code_cites_real_ones():
    defined = Counter(re.findall(rf"^\*\*({REQUIREMENT})\*\* ", SPEC, re.MULTILINE))
    assert set(defined.values()) == {1}
    source = "\n".join(file.read_text() for file in (REPOSITORY / "refimpl/anyshard").rglob("*.py"))
    prefixes = {name.split("-")[0] for name in defined}
    cited = {
        name for name in re.findall(rf"\b{REQUIREMENT}\b", source) if name.split("-")[0] in prefixes
    }
    assert len(cited) > 40
    assert cited <= set(defined)


def test_error_codes_and_dtypes_are_the_spec_s():
    table = (REPOSITORY / "spec/errors.md").read_text().split("## Error codes")[1]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == list(Code)
    assert SCHEMAS["definitions.schema.json"]["$defs"]["dtype"]["enum"] == list(NAMES)
    assert all(f"`{name}`" in SPEC for name in NAMES)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """By kind, a written document with every member in use, and the function that parses it."""
    folder = tmp_path_factory.mktemp("documents")
    anyshard.save(folder / "base", {"frozen": arange(2)})
    mesh = Mesh(dp=2, ranks=[1, 0])
    steps = mesh.pad(0, 2, axis="dp", per_rank=2).split(
        "dp", 0, "even", unit=2, parts=2, sections=[4]
    )
    buffer = FlatBuffer("b", mesh, {"w": (2,)}, axis="dp", offsets=[0], length=2, multiple=2)
    states = [
        {
            "w": Shard(
                np.zeros(2), (4,), steps, trainable=True, aliases=["tied"], attributes={"a": 1}
            ),
            "m": FlatShard(np.zeros(1), buffer, slot="m"),
            "g": Shard(
                np.zeros(2),
                (2,),
                mesh.own("dp", [0, 1]),
                role="gradient",
                parameter="w",
                reduction="sum",
            ),
            "r": Shard(np.zeros(1), (2,), region=rank),
        }
        for rank in range(2)
    ]
    optimizer = anyshard.Optimizer(
        "SGD", {"g": anyshard.ParameterGroup(["w"], {"lr": 0.1})}, {"w": {"n": 1}}
    )
    values = {"v": [(b"x", 2**70), {1: None}, arange(1)]}
    path = folder / "delta"
    anyshard.save(path, {})
    save_id = save_ranks(
        path,
        states,
        commit=False,
        optimizers=optimizer,
        values=values,
        rank_values={"s": 1},
        compression="zstd",
    )
    anyshard.commit(path, save_id=save_id, base=folder / "base", overwrite=True)
    root = Root.parse((path / "zarr.json").read_bytes())
    rank = path / save_id / "rank-00000"
    part = Part.parse((rank / "zarr.json").read_bytes(), save_id, 0)
    metadata = [(rank / entry.name / "zarr.json").read_bytes() for entry in part.arrays]

    def parse_part(data):
        for text, entry in zip(metadata, Part.parse(data, save_id, 0).arrays, strict=False):
            ArrayMetadata.parse(text, entry)  # An entry's counts are checked against this.

    found = {
        "root": (path, Root.parse),
        "manifest": (path / save_id, lambda data: Manifest.parse(data, root)),
        "declaration": (next(path.glob("*/declaration-*")), Declaration.parse),
        "part": (rank, parse_part),
        "array": (
            rank / part.arrays[0].name,
            lambda data: ArrayMetadata.parse(data, part.arrays[0]),
        ),
        "index": (
            rank / part.index.name,
            lambda data: check_index_metadata(data, part.index.length),
        ),
    }
    assert body_of(path / save_id / "zarr.json").keys() >= {"base", "replaces"}
    return {
        kind: (json.loads((at / "zarr.json").read_bytes()), parse)
        for kind, (at, parse) in found.items()
    }


def mutations(node):
    """Copies of a JSON tree with one thing replaced, removed or added."""
    yield from (None, True, -1, 0, 1.5, 2**53, "", "?", [], {})
    if isinstance(node, dict | list):
        yield node | {"extra": 1} if isinstance(node, dict) else node + node[:1]
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            without = copy.copy(node)
            del without[key]
            yield without
            for changed in mutations(node[key]):
                result = copy.copy(node)
                result[key] = changed
                yield result


@pytest.mark.parametrize("kind", ["root", "manifest", "declaration", "part", "array", "index"])
def test_the_parser_refuses_whatever_the_schema_refuses(documents, kind):
    document, parse = documents[kind]
    schema = validator(kind)
    schema.validate(document)
    parse(json.dumps(document).encode())
    refusals = 0
    for mutated in mutations(document):
        try:
            parse(json.dumps(mutated).encode())
        except anyshard.Error:
            refusals += 1
        else:
            schema.validate(mutated)
    assert refusals > 50


@pytest.mark.parametrize("key", ["*/zarr.json", "*/declaration-*/zarr.json"])
def test_the_parser_refuses_whatever_the_schema_of_patches_refuses(key):
    folder = REPOSITORY / "refimpl/tests/golden/1.1/step-3"
    root = Root.parse((folder / "zarr.json").read_bytes())
    document = json.loads(min(folder.glob(key)).read_bytes())
    parse = Declaration.parse if "declaration" in key else lambda data: Manifest.parse(data, root)
    schema, refusals = validator("patch"), 0
    schema.validate(document)
    for mutated in mutations(document):
        try:
            parse(json.dumps(mutated).encode())
        except anyshard.Error:
            refusals += not schema.is_valid(mutated)
        else:
            schema.validate(mutated)
    assert refusals > 50


def test_the_tombstone_satisfies_its_schema():
    validator("tombstone").validate(json.loads(TOMBSTONE))
