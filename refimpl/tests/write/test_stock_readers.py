"""What anyshard writes is plain Zarr v3."""

import pytest

from anyshard._dtypes import NAMES
from support.helpers import random_bits, save_rows
from support.stock_readers import check_stored_arrays


@pytest.mark.parametrize("compression", [None, "zstd", "blosc"])
def test_zarr_python_and_tensorstore_read_every_array(path, compression):
    tensors = {name: random_bits((21, 5), name) for name in NAMES}
    tensors["bool"] = random_bits((21, 5), "uint8") > 127
    save_rows(path, tensors, 2, compression=compression, chunk_bytes=48, object_bytes=200)
    assert check_stored_arrays(path) == 2 * (len(NAMES) + 1)
