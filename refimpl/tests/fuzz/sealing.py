"""Mend a checkpoint's hash chain after an edit, so that the edit reaches the parsers."""

import hashlib
import struct

from anyshard._storage.codecs import crc32c


def files_of(path):
    return {
        str(f.relative_to(path)): f.read_bytes() for f in sorted(path.rglob("*")) if f.is_file()
    }


def sealed(files, key, data):
    """The files that change when `key` gets `data`: itself, and each that gives its digest."""
    changes, pending = {}, [(key, data)]
    while pending:
        key, data = pending.pop(0)
        before = changes.get(key, files[key])
        changes[key] = data
        old, new = (hashlib.sha256(each).hexdigest().encode() for each in (before, data))
        group = "/".join(key.split("/")[:2])  # Two ranks can have identical files.
        parent = {0: None, 1: "", 2: key.split("/")[0] + "/", 3: group + "/"}[key.count("/")]
        if parent is not None and old in files[parent + "zarr.json"]:
            pending.append((parent + "zarr.json", files[parent + "zarr.json"].replace(old, new)))
    return changes


def with_crc(data):
    return bytes(data) + struct.pack("<I", crc32c([memoryview(data)]))


def shard_of(chunks):
    """An object that holds these encoded chunks, with every CRC of its own in order."""
    body, table = b"", b""
    for chunk in map(with_crc, chunks):
        table += struct.pack("<QQ", len(body), len(chunk))
        body += chunk
    return body + with_crc(table)


def write(path, changes):
    for key, data in changes.items():
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        (path / key).write_bytes(data)
