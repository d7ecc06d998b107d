"""Random chains of a transform's operations, with what NumPy makes of them."""

import math

import numpy as np
from hypothesis import strategies as st

from anyshard_conformance.strategies.choices import between, pick, sizes_of

EXTENTS = (1, 2, 2, 3, 4, 4, 6, 8, 12)


class Chain:
    """Steps, and what NumPy makes of them. Stored elements count from 1, so 0 is a new one."""

    def __init__(self, draw, *, lossless):
        self.draw, self.steps, self.made = draw, [], 0
        shape = [pick(draw, EXTENTS) for _ in range(between(draw, 1, 3))]
        numbers = np.arange(1, 3 * math.prod(shape) + 1, dtype=np.int32).reshape(3, *shape)
        self.source = {self.new_name(): array for array in numbers}
        self.tensors = dict(self.source)
        operations = [self.rename, self.concatenate, self.split, self.interleave, self.stack]
        operations += [self.unstack, self.permute, self.permute, self.reshape, self.reshape]
        operations += [self.grow] if lossless else [self.grow, self.crop, self.drop]
        self.rename(pick(draw, list(self.tensors)))
        for _ in range(between(draw, 1, 8)):
            pick(draw, operations)(pick(draw, list(self.tensors)[-4:]))

    def new_name(self):
        self.made += 1
        return f"t{self.made}"

    def dim_of(self, name):
        ndim = self.tensors[name].ndim
        return between(self.draw, -ndim, ndim - 1)

    def divisor(self, number):
        return pick(self.draw, [n for n in range(1, max(number, 1) + 1) if not number % n])

    def replace(self, name, array, **step):
        del self.tensors[name]
        self.tensors[name] = array
        self.steps.append(step)

    def rename(self, name):
        self.tensors[new := self.new_name()] = self.tensors.pop(name)
        self.steps.append({"rename": name, "to": new})

    def drop(self, name):
        if len(self.tensors) > 1:
            del self.tensors[name]
            self.steps.append({"drop": name})

    def concatenate(self, name):
        dim, array = self.dim_of(name), self.tensors[name]
        names = [
            other
            for other, each in self.tensors.items()
            if each.ndim == array.ndim
            and [*np.delete(each.shape, dim)] == [*np.delete(array.shape, dim)]
        ]
        names = self.draw(st.permutations(names))[:3]
        parts = [self.tensors.pop(each) for each in names]
        groups = self.divisor(math.gcd(*(sizes := [part.shape[dim] for part in parts])))
        shares = zip(*(np.split(part, groups, dim) for part in parts), strict=True)
        self.tensors[new := self.new_name()] = np.concatenate(
            [*(s for g in shares for s in g)], dim
        )
        self.steps.append(
            {"concatenate": names, "to": new, "dim": dim, "groups": groups, "sizes": sizes}
        )

    def split(self, name):
        dim, array = self.dim_of(name), self.tensors.pop(name)
        groups = self.divisor(array.shape[dim])
        shares = [n for n in sizes_of(self.draw, array.shape[dim] // groups, 3) if n]
        cut = [np.split(g, np.cumsum(shares)[:-1], dim) for g in np.split(array, groups, dim)]
        made = {self.new_name(): np.concatenate(part, dim) for part in zip(*cut, strict=True)}
        self.tensors |= made
        sizes = [share * groups for share in shares]
        self.steps.append(
            {"split": name, "to": list(made), "dim": dim, "groups": groups, "sizes": sizes}
        )

    def interleave(self, name):
        dim, array = self.dim_of(name), self.tensors[name]
        groups = self.divisor(extent := array.shape[dim])
        parts = self.divisor(size := extent // groups)
        order = [
            group * size + part * (size // parts) + at
            for group in range(groups)
            for at in range(size // parts)
            for part in range(parts)
        ]
        key, order = pick(self.draw, [("interleave", order), ("deinterleave", np.argsort(order))])
        step = {key: name, "dim": dim, "groups": groups, "parts": parts}
        self.replace(name, array.take(order, dim), **step)

    def stack(self, name):
        shape, stem = self.tensors[name].shape, self.new_name()
        names = [other for other, each in self.tensors.items() if each.shape == shape]
        dim = between(self.draw, -len(shape) - 1, len(shape))
        self.steps += [{"rename": old, "to": f"{stem}.{n}"} for n, old in enumerate(names)]
        self.tensors[stem] = np.stack([self.tensors.pop(each) for each in names], dim)
        self.steps.append({"stack": stem + ".{n}", "to": stem, "dim": dim})

    def unstack(self, name):
        if self.tensors[name].ndim > 1 and self.tensors[name].shape[dim := self.dim_of(name)] < 13:
            stem = self.new_name()
            for number, each in enumerate(np.moveaxis(self.tensors.pop(name), dim, 0)):
                self.tensors[f"{stem}_{number}"] = each
            self.steps.append({"unstack": name, "to": stem + "_{n}", "dim": dim})

    def permute(self, name):
        dims = self.draw(st.permutations(range(self.tensors[name].ndim)))
        self.replace(name, self.tensors[name].transpose(dims), permute=name, dims=dims)

    def reshape(self, name):
        array, shape = self.tensors[name], []
        for _ in range(between(self.draw, 0, 3)):
            shape.append(self.divisor(array.size // math.prod(shape)))
        shape.insert(between(self.draw, 0, len(shape)), -1)
        step = {"reshape": name, "shape": shape, "from": array.shape}
        self.replace(name, array.reshape(shape), **step)

    def crop(self, name):
        dim, array = self.dim_of(name), self.tensors[name]
        size = between(self.draw, 1, array.shape[dim])
        self.replace(name, array.take(range(size), dim), crop=name, dim=dim, size=size)

    def grow(self, name):
        dim, array = self.dim_of(name), self.tensors[name]
        more = [(0, 0)] * array.ndim
        more[dim] = (0, between(self.draw, 0, 3))
        step = {"grow": name, "dim": dim, "from": array.shape[dim]}
        self.replace(name, new := np.pad(array, more), size=new.shape[dim], **step)
