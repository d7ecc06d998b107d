"""From JAX's shardings to the format's layouts and regions. Each device is a rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from anyshard._errors import Error
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Layout, Mesh, interned
from anyshard._layout.region import Box, Region
from anyshard._layout.steps import Split


def boxes_by_device(sharding: Sharding, shape: Shape, *, own: bool = True) -> dict[Any, Box]:
    """What each device holds: of this process, or if not `own` of all."""
    indexes = sharding.addressable_devices_indices_map if own else sharding.devices_indices_map
    return {device: box_of(index, shape) for device, index in indexes(shape).items()}


def box_of(index: Sequence[slice] | None, shape: Shape) -> Box:
    spans = zip(index or (), shape, strict=True)
    return tuple(
        [(span.start or 0, extent if span.stop is None else span.stop) for span, extent in spans]
    )


def whole_box(shape: Shape) -> Box:
    return tuple([(0, extent) for extent in shape])


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple([slice(*span) for span in box])


@lru_cache(maxsize=4096)
def region_of(box: Box) -> Region:
    return Region(box)


class DeviceRanks:
    """The devices that hold any of a tree's arrays, in the order of its largest mesh.

    Attributes:
        of: each one's rank. A process with none of them has its first device here too.
    """

    def __init__(self, shardings: Iterable[Sharding], processes: Iterable[int]) -> None:
        uses = Counter(shardings)
        meshes = Counter[Any]()
        for sharding, count in uses.items():
            if isinstance(sharding, NamedSharding):
                meshes[sharding.mesh] += count
        largest = sorted(meshes, key=lambda mesh: (-mesh.size, -meshes[mesh]))
        devices = [device for mesh in largest for device in mesh.devices.flat]
        devices += sorted({d for each in uses for d in each.device_set}, key=lambda d: d.id)
        idle = set(processes) - {device.process_index for device in devices}
        devices += [jax.local_devices(process)[0] for process in sorted(idle)]
        self.of = {device: rank for rank, device in enumerate(dict.fromkeys(devices))}
        self._layouts = {sharding: self._derive(sharding) for sharding in uses}

    def layout(self, sharding: Sharding) -> Layout | None:
        """None if it can only be stored as regions."""
        return self._layouts[sharding]

    def _derive(self, sharding: Sharding) -> Layout | None:
        if not isinstance(sharding, NamedSharding):
            return None
        mesh: Any = sharding.mesh
        ranks = [self.of[device] for device in mesh.devices.flat]
        # An axis of size 1 cuts nothing, but a reshard can make it grow.
        for least in (1, 2):
            sizes = {name: size for name, size in mesh.shape.items() if size >= least}
            cuts = [_axes_in(cut, sizes) for cut in sharding.spec]
            with suppress(Error):  # Too many axes, or a name that the format does not allow.
                own = Mesh(sizes, ranks=None if ranks == [*range(len(self.of))] else ranks)
                steps = [Split(axes, dim) for dim, axes in enumerate(cuts) if axes]
                return interned(Layout(own, steps))
        return None


def _axes_in(cut: Any, sizes: dict[Any, int]) -> tuple[str, ...]:
    return tuple(axis for axis in (cut if isinstance(cut, tuple) else (cut,)) if axis in sizes)
