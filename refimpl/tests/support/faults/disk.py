"""Watch the system calls that change a folder, and work out what a power cut could leave of it.

The model promises what POSIX does and no more. A file's content is safe after its own fsync, and a
name after the fsync of its folder. Any subset of the other changes may survive.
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

    def after_cut(self, survives):
        if self.safe == len(self.data) or survives():
            return self.data
        return self.data[: self.safe].ljust(len(self.data) if survives() else 0, b"\0")


class _Folder:
    def __init__(self, names=None):
        self.names, self.safe, self.changes = dict(names or {}), dict(names or {}), []

    def change(self, names):
        """Set names at one stroke. None removes one."""
        self.names |= names
        self.changes.append(names)

    def sync(self):
        self.safe, self.changes = dict(self.names), []

    def after_cut(self, survives):
        names = dict(self.safe)
        for change in self.changes:
            names |= change if survives() else {}
        return tuple(
            (name, node.after_cut(survives)) for name, node in sorted(names.items()) if node
        )


def _model_of(path):
    if path.is_file():
        return _File(path.read_bytes())
    return _Folder({child.name: _model_of(child) for child in path.iterdir()})


def image_of(path):
    return _model_of(path).after_cut(None)


def restore(image, path):
    if isinstance(image, bytes):
        path.write_bytes(image)
    else:
        path.mkdir()
        for name, child in image:
            restore(child, path / name)


class Disk:
    """The folder `top`, all of which is durable at the start. For one thread."""

    def __init__(self, top):
        self._top, self._model, self._open = top, _model_of(top), {}

    def after_cut(self, survives):
        """An image of the folder, where `survives()` decides each change that is not durable."""
        return self._model.after_cut(survives)

    @contextmanager
    def watching(self, before):
        """Call `before(name, path)` ahead of each change. It may raise in the call's place."""
        with pytest.MonkeyPatch.context() as patch:
            for name in _CHANGES:
                patch.setattr(os, name, self._watched(name, getattr(os, name), before))
            yield

    def _watched(self, name, call, before):
        def watched(first, *others, **options):
            path = self._open.get(first, (None,))[0] if isinstance(first, int) else Path(first)
            if path is None or not path.is_relative_to(self._top):
                result = call(first, *others, **options)
                if name == "open":
                    self._open.pop(result, None)
                return result
            if name != "open" or others[0] & os.O_CREAT:
                before(name, path)
            result = call(first, *others, **options)
            self._record(name, path, first, others, result)
            return result

        return watched

    def _record(self, name, path, first, others, result):
        if name == "writev":
            self._open[first][1].data += b"".join(others[0])[:result]
        elif name == "fsync":
            self._open[first][1].sync()
        elif name == "open":
            if others[0] & os.O_CREAT:
                self._node(path.parent).change({path.name: _File()})
            self._open[result] = path, self._node(path)
        elif name in ("link", "replace"):
            target = Path(others[0])
            assert target.parent == path.parent
            moved = {path.name: None} if name == "replace" else {}
            self._node(path.parent).change({target.name: self._node(path), **moved})
        else:
            self._node(path.parent).change({path.name: _Folder() if name == "mkdir" else None})

    def _node(self, path):
        node = self._model
        for name in path.relative_to(self._top).parts:
            node = node.names[name]
        return node
