"""Quantised checkpoints, each beside the plain model that has its dequantised weights."""
