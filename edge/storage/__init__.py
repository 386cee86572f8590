"""File access: atomic writes, protected files, .npz archives and paths."""
