from anyshard_conformance.generate import all_cases, joined_schema
from anyshard_conformance.resources import CASES

joined_schema.FILE.write_text(joined_schema.text())
written = {case.write(CASES) for case in all_cases()}
for stale in set(CASES.rglob("*.json")) - written:
    stale.unlink()
print(f"Wrote {len(written)} cases to {CASES}")
