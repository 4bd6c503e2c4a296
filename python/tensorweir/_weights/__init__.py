"""A weight, its wrapper, what each operator does with it, and edits."""
