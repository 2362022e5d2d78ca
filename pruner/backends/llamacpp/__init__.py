"""GGUF files, quantised, run and timed by llama.cpp's own programs."""
