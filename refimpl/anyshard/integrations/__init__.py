"""anyshard inside other libraries' trainers. Each module imports its own host, and no other."""
