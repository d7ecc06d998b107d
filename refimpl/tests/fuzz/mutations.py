"""Random changes to JSON, to tables of integers and to raw bytes."""

import copy
import json
import struct

EDGES = [0, 1, 2, 3, 4, 7, 16, 17, 255, 256, 65_536, 10**6]
EDGES += [2**n + step for n in (20, 26, 31, 32, 40, 53, 62, 63, 64) for step in (-1, 0)]
EDGES += [-1, -2, -(2**31), -(2**63)]
TEXTS = ["", ".", "..", "../x", "/", "a/b", "a\\b", "\0", "\n", "\x1b[2J", "\ud800", "\u202e", "é"]
TEXTS += ["x" * 5000, "zarr.json", "0", "-1", "1e999", "nan", "9" * 5000, "__class__", "{0}", "%s"]
OTHERS = [None, True, False, 0.5, 1e308, -0.0, 1.0, 10**400, [], {}, [[]], [None], {"": {}}]


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def number(old, chance):
    return chance.choice([chance.choice(EDGES), old + chance.choice([-1, 1]), old * 2, old // 2])


def tree(document, chance):
    """Change one place of a JSON tree. Most changes keep the type, to get past the first checks."""
    places = list(_places(document)) if isinstance(document, dict | list) else []
    if not places:
        return
    holder, key = chance.choice(places)
    old, roll = holder[key], chance.random()
    donor, donor_key = chance.choice(places)
    alike = [each[at] for each, at in places if type(each[at]) is type(old)]
    if roll < 0.1:
        del holder[key]
    elif roll < 0.2:
        holder[key] = copy.deepcopy(chance.choice(chance.choice([EDGES, TEXTS, OTHERS])))
    elif roll < 0.3 and isinstance(holder, list):
        holder[key:key] = [copy.deepcopy(old) for _ in range(chance.choice([1, 1, 2, 20]))]
    elif roll < 0.35 and isinstance(holder, dict) and isinstance(donor_key, str):
        holder[donor_key] = copy.deepcopy(donor[donor_key])
    elif roll < 0.37:
        holder[key] = json.loads("[" * 200 + "]" * 200)
    elif type(old) is int:
        holder[key] = number(old, chance)
    elif type(old) is str and roll < 0.6:
        holder[key] = chance.choice(TEXTS)
    else:
        holder[key] = copy.deepcopy(chance.choice(alike))


def json_text(data, chance, inside=()):
    """`inside` leads to the part of the document that is worth most of the changes."""
    try:
        document = body = json.loads(data)
    except (ValueError, RecursionError):
        return raw(data, chance)
    if chance.random() < 0.05:
        return raw(data, chance)
    for key in inside if chance.random() < 0.95 else ():
        body = body.get(key, body) if isinstance(body, dict) else body
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        tree(body, chance)
    return json.dumps(document).encode()


def words(data, chance):
    table = list(struct.unpack(f"<{len(data) // 8}Q", data[: len(data) // 8 * 8]))
    for _ in range(chance.choice([1, 1, 2, 4]) if table else 0):
        at = chance.randrange(len(table))
        table[at] = chance.choice([number(table[at], chance) % 2**64, chance.choice(table)])
    return struct.pack(f"<{len(table)}Q", *table)


def raw(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, source = (chance.randrange(len(data) + 1) for _ in range(2))
        length, width = chance.choice([1, 2, 4, 8, 32]), chance.choice([1, 2, 4, 8])
        match chance.choice([*range(7), *range(8)]):
            case 0 | 1 if at < len(data):
                data[at] ^= 1 << chance.randrange(8)
            case 2:
                data[at : at + 1] = chance.randbytes(1)
            case 3 | 4:
                edge = chance.choice(EDGES) % 256**width
                data[at : at + width] = edge.to_bytes(width, chance.choice(["little", "big"]))
            case 5:
                data[at : at + chance.choice([0, length])] = data[source : source + length]
            case 6:
                del data[at : at + length]
            case _:
                del data[at:]
    return bytes(data)
