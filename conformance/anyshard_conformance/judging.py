"""Compare a reply with what its step expects, and put the first difference in words."""

import json

from anyshard_conformance.content import WIDTHS, canonical, canonical_values
from anyshard_conformance.oracle import Json


def difference(found: Json, expected: Json, where: str = "") -> str | None:
    """The first place at which two JSON trees differ, in words."""
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in {**expected, **found}:
            inner = f"{where}[{key!r}]" if where else str(key)
            if key not in found or key not in expected:
                return f"{inner} is {'missing' if key in expected else 'not expected'}"
            if key == "data" and expected.get("dtype") in WIDTHS:
                fault = _in_data(found[key], expected[key], expected["dtype"], inner)
            else:
                fault = difference(found[key], expected[key], inner)
            if fault:
                return fault
        return None
    if found == expected:
        return None
    wrong, right = (json.dumps(tree, default=str)[:300] for tree in (found, expected))
    return f"{where} is {wrong}, and should be {right}"


def judge(step: Json, reply: Json) -> str | None:
    request, codes = step["request"], step.get("rejected", [])
    if reply["status"] == "rejected":
        if reply.get("code") not in codes:
            wanted = f"rejected as {' or '.join(codes)}" if codes else "accepted"
            if reply.get("code") == "mismatch" and not codes and "arrays" in request:
                wanted += f": the shapes {[each['shape'] for each in request['arrays']]} are right"
            return (
                f"rejected as {reply.get('code')} ({reply.get('message')}), and should be {wanted}"
            )
        if step.get("unchanged"):
            return _in_arrays(reply, [array["data"] for array in request["arrays"]], request)
        return None
    if "accepted" not in step:
        return f"accepted, and should be rejected as {' or '.join(codes)}"
    expected = step["accepted"]
    try:
        match request["op"]:
            case "describe":
                return difference(canonical(reply), canonical(expected))
            case "rank_values":
                found = canonical_values(reply["values"])
                return difference(found, canonical_values(expected["values"]))
            case "load":
                return _in_arrays(reply, expected["arrays"], request)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        return f"the reply is malformed: {error!r}"
    return difference({key: reply[key] for key in expected if key in reply}, expected)


def _in_arrays(reply: Json, expected: list[str], request: Json) -> str | None:
    arrays = reply.get("arrays")
    if not isinstance(arrays, list) or len(arrays) != len(expected):
        return f"the reply does not have {len(expected)} arrays"
    for found, wanted, array in zip(arrays, expected, request["arrays"], strict=True):
        where = f"the array of {array.get('name') or array['names']!r}"
        if fault := _in_data(found, wanted, array["dtype"], where):
            return fault
    return None


def _in_data(found: Json, expected: str, dtype: str, where: str) -> str | None:
    if found == expected:
        return None
    if not isinstance(found, str) or len(found) != len(expected):
        return f"{where} is {str(found)[:80]!r}, and should have {len(expected)} hexadecimal digits"
    digits = 2 * WIDTHS[dtype]
    number = next(at for at, digit in enumerate(found) if digit != expected[at]) // digits
    wrong, right = (data[number * digits :][:digits] for data in (found, expected))
    return f"{where} has the bytes {wrong} as element {number}, and should have {right}"
