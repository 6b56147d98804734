"""The checks that need a GPU, one module per section."""
