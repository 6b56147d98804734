"""GGUF files from llama.cpp's own tools, and what their oracles make of them."""
