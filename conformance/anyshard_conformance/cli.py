"""The entry point of `anyshard-conformance`, which is installed even where its extra is not."""

import sys


def main() -> None:
    try:
        from anyshard_conformance.commands import group
    except ModuleNotFoundError as error:
        if error.name not in ("hypothesis", "jsonschema", "referencing"):
            raise
        print(f"Error: {error}; run: pip install 'anyshard[conformance]'", file=sys.stderr)
        sys.exit(2)
    group(prog_name="anyshard-conformance")
