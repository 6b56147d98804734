"""Tiny models with experts, linear attention, and the blocks of Gemma 3 and Phi-3."""
