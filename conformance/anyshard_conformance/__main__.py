from anyshard_conformance.cli import main

main()
