"""Folders that run without JAX or the compiler. `linking` and `saving` write them; the rest only needs the runtime."""
