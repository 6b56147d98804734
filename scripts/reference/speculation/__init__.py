"""Speculative decoding's speed on real weights."""
