"""Other tools' formats. An importer makes a Source of them, and an exporter writes a Source out."""
