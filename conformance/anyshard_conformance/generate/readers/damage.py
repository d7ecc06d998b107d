"""What storage can do to a checkpoint after it was written, and in every place."""

from collections.abc import Iterator

from anyshard_conformance import steps
from anyshard_conformance.cases import Case
from anyshard_conformance.encoder import EMPTY_SLOT, Files, Storage, with_crc
from anyshard_conformance.generate.kit import (
    FAR,
    FAR_STORAGE,
    SMALL,
    Fault,
    W,
    content,
    flipped,
    laid_out,
    rows,
    series,
    setting,
    stored,
    tensor,
    without,
)

_SAVE = "checkpoint/s1"
_PART = f"{_SAVE}/rank-00000"


def faults() -> Iterator[Fault]:
    """What storage can do to a checkpoint after it was written."""
    good = stored(SMALL)
    data, others = f"{_PART}/a0/c.0", f"{_SAVE}/rank-00001/a0/c.0"
    pinned = {
        "manifest": f"{_SAVE}/zarr.json",
        "part": f"{_PART}/zarr.json",
        "array-metadata": f"{_PART}/a0/zarr.json",
    }
    for name, key in pinned.items():
        description = f"The {name.replace('-', ' ')} has gained a space, so its digest is another."
        files = good | {key: good[key] + b" "}
        yield Fault(f"changed-{name}", "CORE-2", "corrupt", description, files)
    index = f"{_PART}/index/c.0"
    files = good | {index: flipped(good[index], 8)}
    yield Fault("changed-index", "CORE-2", "corrupt", "A piece's offset has changed.", files)
    for name, key in (pinned | {"index": index, "object": f"{_PART}/a0/c.1"}).items():
        description = f"The {name.replace('-', ' ')} is absent."
        yield Fault(f"no-{name}", "CORE-3", "missing_object", description, without(good, key))
    zeros = without(stored(content(2, W | {"data": "00" * 15})), data)
    description = "An object is absent, and held only the fill value."
    yield Fault("no-object-of-zeros", "CORE-3", "missing_object", description, zeros)

    stale = stored(content(2, tensor("w", [5, 3], rows(2), first=2)))
    swapped = good[data][8:16] + good[data][:8] + good[data][16:]
    for name, cited, description, changed in (
        ("object-cut-short", "CORE-3", "An object has lost its last byte.", good[data][:-1]),
        ("empty-object", "CORE-3", "An object has no bytes.", b""),
        (
            "longer-object",
            "CORE-3",
            "An object has grown, and is still valid Zarr.",
            good[data] * 2,
        ),
        ("flipped-payload", "CORE-4", "One bit of an element has changed.", flipped(good[data], 1)),
        ("flipped-crc", "CORE-4", "One bit of a chunk's CRC has changed.", flipped(good[data], 4)),
        ("swapped-chunks", "CORE-4", "Two chunks have changed places, with their CRCs.", swapped),
        ("object-of-other-rank", "CORE-4", "A whole object is another rank's.", good[others]),
        ("stale-object", "CORE-4", "A whole object is from an earlier step.", stale[data]),
    ):
        yield Fault(name, cited, "corrupt", description, good | {data: changed})
    files = stored(SMALL, slots=setting(1, to=[EMPTY_SLOT, EMPTY_SLOT]))
    yield Fault("no-chunk", "CORE-3 ARR-2", "corrupt", "A chunk's slot is marked empty.", files)


def cases() -> Iterator[Case]:
    """A check that stops after the first few, or short of the last, passes `faults`."""
    long = content(1, tensor("w", [17], rows(1)))
    longer = content(1, tensor("w", [258], rows(1)))
    wide = content(3, tensor("v", [3], rows(3)), tensor("w", [9], rows(3)))
    apart = stored(wide, Storage(1, 1, array_per_tensor=True))
    last = [key for key in apart if "/rank-00002/" in key and "/a0/" not in key]
    blank = content(1, FAR["tensors"][0], FAR["tensors"][1] | {"data": "00" * 30})
    far, later = stored(blank, FAR_STORAGE), [f"{_PART}/a0/c.{number}" for number in (2, 3)]
    for name, cited, code, description, body, variants in (
        (
            "any-chunk",
            "CORE-4",
            "corrupt",
            "Each of six chunks in turn has other elements, and the CRC of those after it.",
            long,
            _in_chunks(stored(long, Storage(3, 3)), 3, 3, range(6), mended=True),
        ),
        (
            "any-stored-crc",
            "CORE-4",
            "corrupt",
            "Each of six chunks in turn has one bit changed in the CRC after it.",
            long,
            _in_chunks(stored(long, Storage(3, 3)), 3, 3, range(6), mended=False),
        ),
        (
            "far-chunk",
            "CORE-4",
            "corrupt",
            "Chunk 256 of 258 has another element, and the CRC of that after it.",
            longer,
            _in_chunks(stored(longer, Storage(1, 258)), 1, 258, range(256, 257), mended=True),
        ),
        (
            "later-object-lost",
            "CORE-3",
            "missing_object",
            "A piece of zeros lies in an array's third and fourth objects. Each in turn is absent.",
            blank,
            {_label(key): without(far, key) for key in later},
        ),
        (
            "later-object-longer",
            "CORE-3",
            "corrupt",
            "A piece lies in an array's third and fourth objects. Each in turn has grown.",
            blank,
            {_label(key): far | {key: far[key] * 2} for key in later},
        ),
        (
            "last-part-changed",
            "CORE-2 CORE-3",
            "corrupt",
            "Each file that the second tensor needs of the last rank in turn has gained a byte.",
            wide,
            {_label(key): apart | {key: apart[key] + b" "} for key in last if _is_read(key)},
        ),
        (
            "last-part-lost",
            "CORE-3",
            "missing_object",
            "Each file that the second tensor needs of the last rank in turn is absent.",
            wide,
            {_label(key): without(apart, key) for key in last if _is_read(key)},
        ),
    ):
        read = steps.rejected(steps.read(body["tensors"][-1]), code)
        yield series(f"core/invalid/{name}", cited, description, variants, read)
        uses = steps.request("validate"), steps.load(laid_out(body, 1, rows(1)), 0)
        taken = (steps.rejected(each, code) for each in uses)
        yield series(f"full/invalid/{name}", f"READ-1 {cited}", description, variants, *taken)


def _in_chunks(
    files: Files, length: int, per_object: int, chunks: range, *, mended: bool
) -> dict[str, Files]:
    variants = {}
    for chunk in chunks:
        key, start = f"{_PART}/a0/c.{chunk // per_object}", chunk % per_object * (length + 4)
        data, stop = files[key], start + length + 4
        old = data[start:stop]
        new = with_crc(flipped(old[:-4], 0)) if mended else flipped(old, -1)
        variants[f"chunk-{chunk}"] = files | {key: data[:start] + new + data[stop:]}
    return variants


def _is_read(key: str) -> bool:
    """A reader can do without the index's metadata."""
    return not key.endswith("/index/zarr.json")


def _label(key: str) -> str:
    return key.removeprefix(f"{_SAVE}/").removesuffix(".json").replace("/", "-")
