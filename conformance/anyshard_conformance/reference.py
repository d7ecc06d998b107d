"""The reference implementation behind the contract, at every level.

    anyshard-conformance run --impl "python -m anyshard_conformance.reference"

This is the only module of the suite that imports anyshard.
"""

import glob
import json
import sys
from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of its dtypes)
import numpy as np
from numpy.typing import NDArray

import anyshard
from anyshard._documents.values import decode_named, encode_named
from anyshard_conformance.contract import FEATURES
from anyshard_conformance.levels import LEVELS
from anyshard_conformance.oracle import Json

_HINTS = ("compression", "chunk_bytes", "object_bytes", "threads")
_DETAILS = ("role", "parameter", "optimizer", "slot", "reduction", "trainable", "aliases")


class Reference:
    """Answers requests. To test another kind of array, override `to_device` and `to_host`."""

    device = "cpu"  # Where `read` puts its result.
    reshard_options: Mapping[str, Any] = {}

    def to_device(self, array: NDArray[Any]) -> Any:
        """The array that anyshard is given to save from, or to load into."""
        return array

    def to_host(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def __call__(self, request: Json) -> Json:
        operation = getattr(self, f"_op_{request['op']}", None)
        if operation is None:
            return {"status": "unsupported"}
        try:
            return {"status": "accepted", **(operation(request) or {})}
        except anyshard.Error as error:
            return _rejection(error)

    def _op_hello(self, request: Json) -> Json:
        return {"levels": list(LEVELS), "features": list(FEATURES)}

    def _op_read(self, request: Json) -> Json:
        layout = _layout(request["layout"]) if "layout" in request else None
        array = self.to_host(
            _open(request).read(
                request["name"], layout=layout, rank=request.get("rank"), device=self.device
            )
        )
        return {"dtype": array.dtype.name, "shape": list(array.shape), "data": _hex(array)}

    def _op_describe(self, request: Json) -> Json:
        checkpoint = _open(request)
        size = checkpoint.value_ranks
        return {
            "world_size": checkpoint.world_size,
            "tensors": [_tensor_json(info) for info in checkpoint.tensors.values()],
            "optimizers": [_optimizer_json(*item) for item in checkpoint.optimizers.items()],
            "values": encode_named(checkpoint.values),
            "rank_values": [encode_named(checkpoint.rank_values(r, size)) for r in range(size)],
        }

    def _op_rank_values(self, request: Json) -> Json:
        values = _open(request).rank_values(request["rank"], request["world_size"])
        return {"values": encode_named(values)}

    def _op_load(self, request: Json) -> Json:
        state, arrays = self._state(request, {})
        reply = {}
        try:
            _open(request).load_into(state, rank=request["rank"], partial=True)
        except anyshard.Error as error:
            reply = _rejection(error)
        return reply | {"arrays": [_hex(self.to_host(array)) for array in arrays]}

    def _op_validate(self, request: Json) -> None:
        anyshard.verify(request["path"], base=request.get("base"), threads=_threads(request))

    def _op_save_part(self, request: Json) -> Json:
        details = {
            tensor["name"]: {key: tensor[key] for key in ("shape", *_DETAILS) if key in tensor}
            | {"attributes": decode_named(tensor, "attributes")}
            | {"discard_padding": request.get("discard_padding", False)}
            for tensor in request["tensors"]
        }
        receipt = anyshard.save_part(
            request["path"],
            self._state(request, details)[0],
            rank=request["rank"],
            world_size=request["world_size"],
            save_id=request["save"],
            optimizers={each["name"]: _optimizer(each) for each in request.get("optimizers", [])},
            values=decode_named(request, "values"),
            rank_values=decode_named(request, "rank_values"),
            spread_replicas=not request.get("mixed"),
            **_options(request),
        )
        return {"receipt": receipt.sha256}

    def _op_commit(self, request: Json) -> None:
        save, digests = request["save"], request.get("receipts")
        anyshard.commit(
            request["path"],
            save_id=save,
            receipts=digests and [anyshard.Receipt(save, *each) for each in enumerate(digests)],
            base=request.get("base"),
            inherit=request.get("inherit"),
            overwrite=request.get("overwrite", False),
            fsync=False,
        )

    def _op_gc(self, request: Json) -> None:
        anyshard.gc(request["path"], min_age=0)

    def _op_reshard(self, request: Json) -> None:
        layouts = request.get("layouts", {})
        anyshard.reshard(
            request["path"],
            request["destination"],
            world_size=request["world_size"],
            mesh=_mesh(request["mesh"]) if "mesh" in request else None,
            layout={glob.escape(name): _layout(each) for name, each in layouts.items()} or None,
            rebalance=request.get("rebalance", False),
            split_rule=request.get("rule"),
            align=request.get("align"),
            base=request.get("base"),
            overwrite=request.get("overwrite", False),
            **_options(request) | self.reshard_options,
        )

    def _state(self, request: Json, details: Json) -> tuple[dict[str, Any], list[Any]]:
        """The request's local arrays as anyshard takes them, and also in the request's order."""
        state: dict[str, Any] = {}
        arrays = []
        for each in request["arrays"]:
            array = np.frombuffer(bytearray.fromhex(each["data"]), each["dtype"])
            region = each.get("region") and anyshard.Region(**each["region"])
            shape = region.shape if region and not region.is_flat else each["shape"]
            arrays.append(array := self.to_device(array.reshape(shape)))
            if "buffer" in each:
                overrides = {
                    member["name"]: {"name": name} | details.get(name, {})
                    for member, name in zip(each["buffer"]["members"], each["names"], strict=True)
                }
                for override in overrides.values():
                    override.pop("shape", None)
                buffer = _buffer(each["buffer"])
                state[each["names"][0]] = anyshard.FlatShard(array, buffer, overrides=overrides)
            elif region:
                shard = anyshard.Shard(array, region=region, **details.get(each["name"], {}))
                state.setdefault(each["name"], []).append(shard)
            else:
                layout, more = _layout(each["layout"]), details.get(each["name"], {})
                state[each["name"]] = anyshard.Shard(array, layout=layout, **more)
        return state, arrays


def _open(request: Json) -> anyshard.Checkpoint:
    return anyshard.open(request["path"], base=request.get("base"), threads=_threads(request))


def _threads(request: Json) -> Any:
    return request.get("hints", {}).get("threads")


def _options(request: Json) -> Any:
    """No request can tell whether a file is durable, so the time for that is saved."""
    hints = request.get("hints", {})
    return {"fsync": False} | {key: hints[key] for key in _HINTS if key in hints}


def _rejection(error: anyshard.Error) -> Json:
    return {"status": "rejected", "code": str(error.code), "message": str(error)}


def _hex(array: NDArray[Any]) -> str:
    return array.tobytes().hex()


def _mesh(mesh: Json) -> anyshard.Mesh:
    axes = {axis["name"]: axis["size"] for axis in mesh["axes"]}
    return anyshard.Mesh(axes, ranks=mesh.get("ranks"))


def _layout(layout: Json) -> anyshard.Layout:
    result = anyshard.Layout(_mesh(layout["mesh"]))
    for step in layout["steps"]:
        if step["step"] == "member":
            return _buffer(step["buffer"]).layout(step["buffer"]["members"][step["index"]]["name"])
        settings = {key: value for key, value in step.items() if key != "step"}
        result = getattr(result, step["step"])(**settings)
    return result


def _buffer(buffer: Json) -> anyshard.FlatBuffer:
    members = buffer["members"]
    return anyshard.FlatBuffer(
        mesh=_mesh(members[0]["layout"]["mesh"]),
        layouts={member["name"]: _layout(member["layout"]) for member in members},
        **buffer | {"members": {member["name"]: member["shape"] for member in members}},
    )


def _optimizer(body: Json) -> anyshard.Optimizer:
    groups = {
        group["name"]: anyshard.ParameterGroup(
            group["parameters"], decode_named(group, "hyperparameters")
        )
        for group in body.get("groups", [])
    }
    state = {name: decode_named(body["state"], name) for name in body.get("state", {})}
    attributes = decode_named(body, "attributes")
    return anyshard.Optimizer(body.get("algorithm", ""), groups, state, attributes)


def _optimizer_json(name: str, optimizer: anyshard.Optimizer) -> Json:
    return {
        "name": name,
        "algorithm": optimizer.algorithm,
        "groups": [
            {
                "name": group_name,
                "parameters": list(group.parameters),
                "hyperparameters": encode_named(group.hyperparameters),
            }
            for group_name, group in optimizer.groups.items()
        ],
        "state": {key: encode_named(values) for key, values in optimizer.state.items()},
        "attributes": encode_named(optimizer.attributes),
    }


def _tensor_json(info: anyshard.TensorInfo) -> Json:
    return {
        "name": info.name,
        "shape": list(info.shape),
        "dtype": info.dtype.name,
        **{key: value for key in _DETAILS if (value := getattr(info, key)) is not None},
        "aliases": list(info.aliases),
        "attributes": encode_named(info.attributes),
    }


def serve(implementation: Reference) -> None:
    for line in sys.stdin:
        print(json.dumps(implementation(json.loads(line))), flush=True)


if __name__ == "__main__":
    serve(Reference())
