"""Save, commit, load, reshard and check: plans from `_layout`, run on a store and a device."""
