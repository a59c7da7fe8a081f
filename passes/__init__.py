"""The passes, one to a file, each a function `run(module, options)`. `pipeline` puts them in order."""
