"""Between inline layouts and a document's `meshes`, `layouts` and `buffers` tables."""

from anyshard_conformance.oracle import Json


class Tables:
    """The tables of a document that is being written."""

    def __init__(self) -> None:
        self.members: dict[str, list[Json]] = {"meshes": [], "layouts": [], "buffers": []}

    def position(self, layout: Json) -> int:
        """Enter a layout, with all that it refers to."""
        if "mesh" not in layout:
            return self._enter("layouts", layout)
        steps = [
            step | {"buffer": self._buffer(step["buffer"])} if "buffer" in step else dict(step)
            for step in layout["steps"]
        ]
        mesh = self._enter("meshes", layout["mesh"])
        return self._enter("layouts", {"mesh": mesh, "steps": steps})

    def _buffer(self, buffer: Json) -> int:
        members = [each | {"layout": self.position(each["layout"])} for each in buffer["members"]]
        return self._enter("buffers", buffer | {"members": members})

    def _enter(self, table: str, item: Json) -> int:
        if item not in self.members[table]:
            self.members[table].append(item)
        return self.members[table].index(item)


def inline(document: Json, position: int) -> Json:
    """The layout at a position of a manifest or a declaration."""

    def buffer(position: int) -> Json:
        found = document["buffers"][position]
        members = [each | {"layout": inline(document, each["layout"])} for each in found["members"]]
        return found | {"members": members}

    layout = document["layouts"][position]
    if "mesh" not in layout:
        return layout
    steps = [
        step | {"buffer": buffer(step["buffer"])} if "buffer" in step else step
        for step in layout["steps"]
    ]
    return {"mesh": document["meshes"][layout["mesh"]], "steps": steps}
