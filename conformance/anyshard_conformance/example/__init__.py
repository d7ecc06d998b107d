"""The reader that implementers copy. It imports nothing of the suite, or of anyshard."""
