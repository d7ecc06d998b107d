"""Read a checkpoint's stored arrays with zarr-python and TensorStore."""

import json
import warnings

import numpy as np
import tensorstore
import zarr

import anyshard


def check_stored_arrays(path):
    """Both libraries must read every array, and find each piece where the index says.

    Returns the number of arrays.
    """
    checkpoint = anyshard.open(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # zarr warns of anything in a folder that is not a node.
        nodes = dict(zarr.open_group(path, mode="r").members(max_depth=None))
    on_disk = [
        file
        for file in path.rglob("zarr.json")
        if json.loads(file.read_bytes())["node_type"] == "array"
    ]
    assert len(on_disk) == sum(isinstance(node, zarr.Array) for node in nodes.values())

    def read(key):
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path / key)}}
        theirs = (
            tensorstore.open(spec | {"fill_missing_data_reads": False}).result().read().result()
        )
        values = nodes[key][:]
        assert (values.dtype, values.tobytes()) == (theirs.dtype, theirs.tobytes())
        return values

    count = 0
    for rank in range(checkpoint.world_size):
        group = f"{checkpoint.id}/rank-{rank:05d}"
        part = nodes[group].attrs["anyshard"]
        if not part["pieces"]:
            continue
        arrays = [read(f"{group}/{array['name']}") for array in part["arrays"]]
        rows = read(f"{group}/{part['index']['name']}")[: 5 * len(part["pieces"])].reshape(-1, 5)
        count += len(arrays) + 1
        for name, (array, offset, start, stop, _) in zip(part["pieces"], rows, strict=True):
            info = checkpoint.tensors[name]
            expected = checkpoint.read(name, region=info.layout.region(info.shape, rank))
            assert (
                np.array(arrays[array][offset : offset + stop - start]).tobytes()
                == expected.tobytes()
            )
    assert count == len(on_disk)
    return count
