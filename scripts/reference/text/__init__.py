"""What transformers makes of the text side of a task."""
