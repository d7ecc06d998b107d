from anyshard_conformance.generate import all_cases
from anyshard_conformance.resources import CASES

written = {case.write(CASES) for case in all_cases()}
for stale in set(CASES.rglob("*.json")) - written:
    stale.unlink()
print(f"Wrote {len(written)} cases to {CASES}")
