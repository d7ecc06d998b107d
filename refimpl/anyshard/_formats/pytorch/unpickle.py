"""Read a pickle as data. Nothing that it names is imported or called.

The standard Unpickler, even with `find_class` overridden, allocates what a length field or a memo
index asks for, and hashes whatever nest of tuples it is given as a key. So this is a machine of
its own. A call goes to the allow-list of builders that the caller gives, and any other call
becomes an inert Instance.
"""

from __future__ import annotations

import pickle
import pickletools
import struct
from collections.abc import Callable, Mapping
from mmap import mmap
from typing import Any

from anyshard._formats.pytorch.inert import Global, Instance, expect
from anyshard._sources.problems import malformed, unsupported

Builders = Mapping[str, Callable[..., Any]]

_SIZED = {str, bytes, list, tuple, dict}
_MOST_KEY_PARTS = 64
_MOST_NAME_BYTES = 1024
_MOST_INTEGER_BYTES = 1024
_LEAST_WORK = 2**20  # how much the builders may copy, beyond a multiple of the pickle's length


def _by_code(table: Mapping[bytes, Any]) -> dict[int, Any]:
    return {code[0]: entry for code, entry in table.items()}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _long(data: bytes) -> int:
    if len(data) > _MOST_INTEGER_BYTES:
        raise malformed(f"the pickle has an integer of {len(data):,} bytes")
    return int.from_bytes(data, "little", signed=True)


_U1, _U2, _U4, _U8 = map(struct.Struct, ("<B", "<H", "<I", "<Q"))
_NUMBERS = _by_code(
    {
        pickle.BININT1: _U1,
        pickle.BININT2: _U2,
        pickle.BININT: struct.Struct("<i"),
        pickle.BINFLOAT: struct.Struct(">d"),
    }
)
_COUNTED = _by_code(
    {
        pickle.SHORT_BINUNICODE: (_U1, _text),
        pickle.BINUNICODE: (_U4, _text),
        pickle.BINUNICODE8: (_U8, _text),
        pickle.SHORT_BINSTRING: (_U1, _text),
        pickle.BINSTRING: (_U4, _text),
        pickle.SHORT_BINBYTES: (_U1, bytes),
        pickle.BINBYTES: (_U4, bytes),
        pickle.BINBYTES8: (_U8, bytes),
        pickle.BYTEARRAY8: (_U8, bytes),
        pickle.LONG1: (_U1, _long),
        pickle.LONG4: (_U4, _long),
    }
)
_PUTS = _by_code({pickle.BINPUT: _U1, pickle.LONG_BINPUT: _U4})
_CONSTANTS = _by_code(
    {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False, pickle.EMPTY_TUPLE: ()}
)
_EMPTY = _by_code({pickle.EMPTY_DICT: dict, pickle.EMPTY_LIST: list, pickle.EMPTY_SET: list})
_TUPLES = _by_code({pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3})
_SKIPPED = _by_code({pickle.PROTO: 1, pickle.FRAME: 8})
_MEMOIZE, _STOP = pickle.MEMOIZE[0], pickle.STOP[0]
_BINGET, _LONG_BINGET = pickle.BINGET[0], pickle.LONG_BINGET[0]
_WITH_NUMBER = {_LONG_BINGET: _U4, **_NUMBERS, **_PUTS}
_WITH_NUMBER |= {code: length for code, (length, _) in _COUNTED.items()}


def unpickle(
    data: bytes | mmap,
    builders: Builders,
    persistent: Callable[[Any], Any] | None = None,
    start: int = 0,
) -> tuple[Any, int]:
    """The object at `start`, and where its pickle ends. Sets come as lists."""
    machine = _Machine(data, builders, persistent, start)
    try:
        return machine.run(), machine.at
    except (IndexError, KeyError, ValueError, struct.error):
        raise malformed(f"the pickle is damaged or cut short, near byte {machine.at:,}") from None


def checked_key(key: Any) -> Any:
    """`key`, if it can be hashed, and in little time."""
    if type(key) is str or type(key) is Instance:
        return key
    parts = [key]
    for part in parts:
        if type(part) is int and abs(part) >= 2**64:  # Many larger ones can share one hash.
            raise unsupported("the pickle has a dict with an integer of over 64 bits as its key")
        if type(part) is tuple and len(parts) + len(part) <= _MOST_KEY_PARTS:
            parts += part
        elif not isinstance(part, str | int | float | bytes | Global | Instance | None):
            raise unsupported(f"the pickle has a dict with a {type(part).__name__} as its key")
    return key


class _Machine:
    def __init__(
        self,
        data: bytes | mmap,
        builders: Builders,
        persistent: Callable[[Any], Any] | None,
        start: int,
    ) -> None:
        self.at = start
        self._data = data
        self._builders = builders
        self._persistent = persistent
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._work = 0

    def run(self) -> Any:
        """The commonest opcodes come first, and use locals: DCP's metadata has millions."""
        data, stack, at = self._data, self._stack, self.at
        memo: dict[int, Any] = {}
        try:
            while True:
                code = data[at]
                at += 1
                if code == _MEMOIZE:
                    memo[len(memo)] = stack[-1]
                elif code == _BINGET:
                    stack.append(memo[data[at]])
                    at += 1
                elif code in _WITH_NUMBER:
                    form = _WITH_NUMBER[code]
                    (number,) = form.unpack_from(data, at)
                    at += form.size
                    if code in _NUMBERS:
                        stack.append(number)
                    elif code in _PUTS:
                        memo[number] = stack[-1]
                    elif code == _LONG_BINGET:
                        stack.append(memo[number])
                    elif at + number > len(data):
                        raise IndexError
                    else:
                        stack.append(_COUNTED[code][1](data[at : at + number]))
                        at += number
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                elif code in _TUPLES:
                    count = _TUPLES[code]
                    stack[-count] = tuple(stack[-count:])
                    del stack[len(stack) - count + 1 :]
                elif code in _EMPTY:
                    stack.append(_EMPTY[code]())
                elif code in _SKIPPED:
                    at += _SKIPPED[code]
                elif code == _STOP:
                    return stack.pop()
                else:
                    self.at = at
                    self._combine(data[at - 1 : at])
                    at = self.at
        finally:
            self.at = at

    def _combine(self, code: bytes) -> None:
        stack = self._stack
        match code:
            case pickle.MARK:
                self._marks.append(len(stack))
            case pickle.REDUCE | pickle.NEWOBJ:
                args = stack.pop()
                stack[-1] = self._call(stack[-1], args)
            case pickle.SETITEMS | pickle.SETITEM:
                flat = self._marked() if code == pickle.SETITEMS else [stack.pop(-2), stack.pop()]
                entries = stack[-1].entries if isinstance(stack[-1], Instance) else stack[-1]
                pairs = zip(map(checked_key, flat[::2]), flat[1::2], strict=True)
                expect(entries, dict, "what the pickle fills").update(pairs)
            case pickle.BUILD:
                state = stack.pop()
                if isinstance(stack[-1], Instance):  # A dict's is `_metadata`: module versions.
                    stack[-1].state = state
            case pickle.TUPLE:
                stack.append(tuple(self._marked()))
            case pickle.APPENDS | pickle.ADDITEMS | pickle.APPEND:
                added = [stack.pop()] if code == pickle.APPEND else self._marked()
                items = stack[-1].items if isinstance(stack[-1], Instance) else stack[-1]
                expect(items, list, "what the pickle appends to").extend(added)
            case pickle.GLOBAL:
                stack.append(_global(self._line(), self._line()))
            case pickle.STACK_GLOBAL:
                stack.append(_global(stack.pop(-2), stack.pop()))
            case pickle.BINPERSID if self._persistent:
                stack[-1] = self._persistent(stack[-1])
            case pickle.FROZENSET:
                stack.append(self._marked())
            case pickle.NEWOBJ_EX:
                args = stack.pop(-2), stack.pop()
                stack[-1] = Instance(expect(stack[-1], Global, "a class"), args)
            case pickle.INT | pickle.LONG:  # Protocol 1 has booleans and large integers as text.
                text = self._line()
                stack.append(text == "01" if text in ("00", "01") else int(text.removesuffix("L")))
            case pickle.POP:
                stack.pop()
            case pickle.POP_MARK:
                self._marked()
            case _:
                known = next((op for op in pickletools.opcodes if ord(op.code) == code[0]), None)
                if known is None:
                    raise ValueError
                raise malformed(f"the pickle uses {known.name}, which PyTorch does not write")

    def _call(self, function: Any, args: Any) -> Any:
        expect(args, tuple, "a call's arguments")
        if isinstance(function, Instance):  # A method or a partial: as inert as its maker.
            return Instance(function.kind, (function, args))
        builder = self._builders.get(str(expect(function, Global, "what the pickle calls")))
        if builder is None:
            return Instance(function, args)
        # The memo lets a short pickle pass one long argument again and again.
        for argument in args:
            self._work += 1 + len(argument) if type(argument) in _SIZED else 1
        if self._work > _LEAST_WORK + 8 * self.at:
            raise malformed("the pickle expands to many times its own size")
        try:
            return builder(*args)
        except TypeError:
            raise malformed(f"the pickle calls {function} with the wrong arguments") from None

    def _marked(self) -> list[Any]:
        start = self._marks.pop()
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _line(self) -> str:
        start = self.at
        self.at += self._data[start : start + _MOST_NAME_BYTES].index(b"\n") + 1
        return _text(self._data[start : self.at - 1])


def _global(module: Any, name: Any) -> Global:
    if len(expect(module, str, "a module")) + len(expect(name, str, "a name")) > _MOST_NAME_BYTES:
        raise ValueError
    return Global("builtins" if module == "__builtin__" else module, name)
