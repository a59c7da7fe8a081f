"""The JAX front end: ops, tracing, compiling and the compile cache."""
