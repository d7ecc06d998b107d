import pytest

import anyshard
from support import ruda_writer as ruda
from support.ruda_examples import imported
from support.rust import records_in


@pytest.fixture
def resharded(tmp_path):
    """Checks a job's files against ruda's own for the new world, and gives the import."""

    def run(old=3, new=2, suffix=".mpk", precision="Full", **builders):
        ckpt = imported(ruda.write_job(tmp_path / "old", old, suffix, precision, **builders))
        moved = tmp_path / "moved"
        anyshard.reshard(ckpt.path, moved, world_size=new, fsync=False)
        anyshard.export(moved, tmp_path / "new", to="ruda" if suffix == ".mpk" else "ruda-gz")
        expected = ruda.write_job(tmp_path / "expected", new, suffix, precision, **builders)
        assert records_in(tmp_path / "new") == records_in(expected)
        return ckpt

    return run
