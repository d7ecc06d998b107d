"""The requirements that no run can vouch for (spec/conformance.md, "What the suite cannot see")."""

PARTLY_SEEN = (
    *("CORE-7", "WRI-1", "WRI-6", "WRI-8", "COM-7", "COM-10", "GC-1", "GC-2", "GC-4"),
    *("MOD-12", "MOD-13", "LIM-1", "LIM-2"),
)
# With the levels that each binds.
UNSEEN = {
    "READ-6": ("full", "resharder"),
    "READ-7": ("full",),
    "WRI-7": ("split-writer", "writer", "resharder"),
}
