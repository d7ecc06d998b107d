import pytest

import anyshard
from support import ruda_writer as ruda
from support.ruda_examples import imported


@pytest.fixture
def resharded(tmp_path):
    """Checks a job's files against ruda's own for the new world, and gives the import."""

    def run(old=3, new=2, suffix=".mpk", precision="Full", options=None, **builders):
        ckpt = imported(ruda.write_job(tmp_path / "old", old, suffix, precision, **builders))
        moved = tmp_path / "moved"
        anyshard.reshard(ckpt.path, moved, world_size=new, fsync=False, **(options or {}))
        anyshard.export(moved, tmp_path / "new", to="ruda" if suffix == ".mpk" else "ruda-gz")
        expected = ruda.write_job(tmp_path / "expected", new, suffix, precision, **builders)
        assert ruda.read_job(tmp_path / "new") == ruda.read_job(expected) != {}
        return ckpt

    return run
