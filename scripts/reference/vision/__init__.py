"""Tiny random vision-language models, their tasks, and what transformers makes of them."""
