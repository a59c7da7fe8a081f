"""Benchmarks of single matmuls, with llama.cpp as the peer."""
