"""Tiny models of gpt-oss, Gemma 4, Qwen3-Next, Qwen3-VL-MoE, GLM-4.5 and Mistral 3."""
