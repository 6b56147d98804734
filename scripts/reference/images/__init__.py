"""Image files, and the pixels, tokens and positions that transformers makes of them."""
