"""Find data files, open them, and read their records."""
