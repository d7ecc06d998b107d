"""Each contender's way to save a dict of arrays and to load it back, in one process."""

import importlib

BASELINE = "plain I/O"

_CLASSES = {
    BASELINE: "plain.Plain",
    "anyshard": "with_anyshard.Anyshard",
    "DCP": "with_dcp.Dcp",
    "safetensors": "with_safetensors.Safetensors",
    "fastsafetensors": "with_fastsafetensors.FastSafetensors",
    "Run:ai streamer": "with_runai.RunaiStreamer",
    "tensorizer": "with_tensorizer.Tensorizer",
    "Orbax": "with_orbax.Orbax",
    "TensorStore": "with_tensorstore.TensorStore",
    "zarr-python": "with_zarr.Zarr",
}
NAMES = tuple(_CLASSES)


def contender_named(name):
    """Its class. Only that one's library is imported, so the others need not be installed."""
    module, kind = _CLASSES[name].split(".")
    return getattr(importlib.import_module(f"peers.{module}"), kind)
