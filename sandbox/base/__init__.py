"""What every layer may use: time, paths, text, documents and the shipped tables."""
