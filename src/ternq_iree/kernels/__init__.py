"""Kernel generators, and the choice between them."""
