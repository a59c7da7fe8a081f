from ternq_iree.array import decode_on_host as dequantize  # noqa: F401
