"""Tiny models with tasks for stock 3.8.0, which transformers 5.19.0 judges."""
