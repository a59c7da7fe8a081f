"""llama.cpp's logits for a model: `python llama_cpp_logits.py LIBRARY_FOLDER MODEL TOKENS.npz OUT.npy`.

It has its own process, because llama.cpp aborts on input that it dislikes.
"""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p
from pathlib import Path

import numpy as np


class Parameters(ctypes.Structure):
    """Larger than either parameter struct, whose fields change often. The defaults only pass through."""

    _fields_ = (("opaque", ctypes.c_uint64 * 128),)


class Batch(ctypes.Structure):
    _fields_ = (("count", c_int32), ("tokens", c_void_p), ("unused", c_void_p * 4), ("wanted", c_void_p))


def main(folder, model_path, tokens_path, out_path):
    library = ctypes.CDLL(str(next(Path(folder).glob("libllama.*"))))

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    def handle(name, *arguments):
        return c_void_p(call(name, c_void_p, *arguments) or sys.exit(f"llama_{name} failed"))

    call("backend_init", None)
    model = handle("model_load_from_file", c_char_p(model_path.encode()), call("model_default_params", Parameters))
    context = handle("init_from_model", model, call("context_default_params", Parameters))
    call("set_n_threads", None, context, 1, 1)
    tokens = np.load(tokens_path)["tokens"].astype(np.int32)
    wanted = np.ones(len(tokens), np.int8)
    if call("decode", c_int32, context, Batch(len(tokens), tokens.ctypes.data, wanted=wanted.ctypes.data)):
        sys.exit("llama_decode failed")
    shape = len(tokens), call("vocab_n_tokens", c_int32, handle("model_get_vocab", model))
    np.save(out_path, np.ctypeslib.as_array(call("get_logits", POINTER(c_float), context), shape))


if __name__ == "__main__":
    main(*sys.argv[1:])
