"""Watch the system calls that change a folder, and work out what a power cut could leave of it.

The model promises what POSIX does and no more. A file's content is safe after its own fsync, and a
name after the fsync of its folder. Any subset of the other changes may survive. A rename is one
change, even between two folders.
"""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

_CHANGES = ("open", "writev", "fsync", "link", "replace", "unlink", "mkdir", "rmdir")


class Killed(BaseException):
    """Raised by every change from the moment that a process counts as dead."""


class _File:
    def __init__(self, data=b""):
        self.data, self.safe = data, len(data)

    def sync(self):
        self.safe = len(self.data)

    def after_cut(self, survives, fates):
        if self.safe == len(self.data) or survives():
            return self.data
        return self.data[: self.safe].ljust(len(self.data) if survives() else 0, b"\0")


class _Change:
    is_durable = False


class _Folder:
    def __init__(self, names=None):
        self.names, self.safe, self.changes = dict(names or {}), dict(names or {}), []

    def change(self, names, part_of=None):
        """Set names at one stroke. None removes one."""
        self.names |= names
        self.changes.append((names, part_of or _Change()))

    def sync(self):
        for _, change in self.changes:
            change.is_durable = True
        self.safe, self.changes = dict(self.names), []

    def after_cut(self, survives, fates):
        names = dict(self.safe)
        for changed, change in self.changes:
            if change not in fates:
                fates[change] = change.is_durable or survives()
            names |= changed if fates[change] else {}
        kept = [(name, node) for name, node in sorted(names.items()) if node]
        return tuple((name, node.after_cut(survives, fates)) for name, node in kept)


def _model_of(path):
    if path.is_file():
        return _File(path.read_bytes())
    return _Folder({child.name: _model_of(child) for child in path.iterdir()})


def _catch_up(folder, path):
    for child in path.iterdir():
        if not folder.names.get(child.name):
            folder.change({child.name: _File()})
        if isinstance(node := folder.names[child.name], _Folder):
            _catch_up(node, child)
        elif (data := child.read_bytes()) != node.data:
            node.data, node.safe = data, 0


def image_of(path):
    return _model_of(path).after_cut(None, {})


def restore(image, path):
    if isinstance(image, bytes):
        path.write_bytes(image)
    else:
        path.mkdir()
        for name, child in image:
            restore(child, path / name)


class Disk:
    """The folder `top`, all of which is durable at the start. For one thread.

    With `scans`, it also finds what was written through Python's file objects, as exports are.
    """

    def __init__(self, top, *, scans=False):
        self._scans = scans
        self._top, self._model, self._open = top, _model_of(top), {}

    def after_cut(self, survives):
        """An image of the folder, where `survives()` decides each change that is not durable."""
        return self._model.after_cut(survives, {})

    @contextmanager
    def watching(self, before):
        """Call `before(name, path)` ahead of each change. It may raise in the call's place."""
        with pytest.MonkeyPatch.context() as patch:
            for name in _CHANGES:
                patch.setattr(os, name, self._watched(name, getattr(os, name), before))
            yield

    def _watched(self, name, call, before):
        def watched(first, *others, **options):
            path = self._path_of(first) if isinstance(first, int) else Path(first)
            if path is None or not path.is_relative_to(self._top):
                result = call(first, *others, **options)
                if name == "open":
                    self._open.pop(result, None)
                return result
            if self._scans:
                _catch_up(self._model, self._top)
            if name != "open" or others[0] & os.O_CREAT:
                before(name, path)
            result = call(first, *others, **options)
            self._record(name, path, first, others, result)
            return result

        return watched

    def _path_of(self, descriptor):
        if self._scans:  # A file object's descriptor did not come from `os.open`.
            return Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        return self._open.get(descriptor, (None,))[0]

    def _opened(self, descriptor, path):
        return self._node(path) if self._scans else self._open[descriptor][1]

    def _record(self, name, path, first, others, result):
        if name == "writev":
            self._opened(first, path).data += b"".join(others[0])[:result]
        elif name == "fsync":
            self._opened(first, path).sync()
        elif name == "open":
            if others[0] & os.O_CREAT and not self._node(path.parent).names.get(path.name):
                self._node(path.parent).change({path.name: _File()})
            self._open[result] = path, self._node(path)
        elif name in ("link", "replace"):
            target, node, both = Path(others[0]), self._node(path), _Change()
            self._node(target.parent).change({target.name: node}, both)
            if name == "replace":
                self._node(path.parent).change({path.name: None}, both)
        else:
            self._node(path.parent).change({path.name: _Folder() if name == "mkdir" else None})

    def _node(self, path):
        node = self._model
        for name in path.relative_to(self._top).parts:
            node = node.names[name]
        return node
