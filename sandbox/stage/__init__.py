"""Staged writes: a kept overlay of a project, what it would change, and landing that."""
