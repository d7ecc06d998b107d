"""A checkpoint of a later major version is neither read, collected nor replaced."""

import anyshard
from support.helpers import arange, files_under, refused, rewrite


def test_a_future_major_version_is_refused_with_both_versions(path):
    anyshard.save(path, {"w": arange(3)}, fsync=False)
    rewrite(path / "zarr.json", lambda root: root.update(version="2.3"))
    before = files_under(path)
    for use in (anyshard.open, anyshard.gc, lambda at: anyshard.save(at, {}, overwrite=True)):
        with refused("unsupported_version", "2.3", "1.1"):
            use(path)
    assert files_under(path) == before
