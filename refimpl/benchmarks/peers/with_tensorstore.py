"""Zarr v3 on OCDBT in one transaction, as Orbax writes, with no compression. It fsyncs."""

import tensorstore

from peers.contender import Contender

_DEEP = "16 reads in flight"


class TensorStore(Contender):
    cold_ways = (_DEEP,)

    def save(self):
        with tensorstore.Transaction(atomic=True) as transaction:
            for name, array in self._open_all(create=True, transaction=transaction).items():
                array.write(self.state[name], can_reference_source_data_indefinitely=True).result()

    def load_into(self, targets, way):
        copies = [
            tensorstore.array(targets[name], copy=False, write=True).write(array)
            for name, array in self._open_all(way).items()
        ]
        for copy in copies:
            copy.result()

    def load(self, way):
        reading = {name: array.read() for name, array in self._open_all(way).items()}
        return {name: future.result() for name, future in reading.items()}

    def _open_all(self, way=None, **options):
        limits = {"data_copy": self.threads, "file_io": 16 if way == _DEEP else self.threads}
        context = tensorstore.Context({f"{k}_concurrency": {"limit": n} for k, n in limits.items()})
        opening = {}
        for number, (name, array) in enumerate(self.state.items()):
            store = {"driver": "ocdbt", "base": f"file://{self.path}", "path": f"{number}/"}
            spec = {"driver": "zarr3", "kvstore": store}
            if options:
                grid = {"name": "regular", "configuration": {"chunk_shape": array.shape}}
                spec["metadata"] = {
                    "shape": array.shape,
                    "data_type": array.dtype.name,
                    "chunk_grid": grid,
                }
            opening[name] = tensorstore.open(spec, context=context, **options)
        return {name: future.result() for name, future in opening.items()}
