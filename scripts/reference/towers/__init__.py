"""Tiny vision models that transformers 5.19.0 judges: Gemma 3 and 4, Mistral 3, Qwen3-VL-MoE."""
