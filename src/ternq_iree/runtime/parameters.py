"""Hands a module its weights. IREE's own provider would copy them to the GPU once for each module that uses them."""

from collections.abc import Mapping
from typing import Any

import iree.runtime as rt
import numpy as np

from ternq_iree.runtime.backends import Buffer


def parameters_module(buffers: Mapping[str, Buffer]) -> Any:
    """A stand-in for IREE's `io_parameters` module, whose `load` returns buffers that are on the device already."""

    def load(_state: Any, _device: Any, _affinity: int, _wait: Any, done: Any, *request: Any) -> Any:
        *_, table, names, _spans = request
        text, loaded = bytes(names.deref(rt.VmBuffer)), rt.VmVariantList(len(buffers))
        for first, length in np.frombuffer(bytes(table.deref(rt.VmBuffer)), np.uint32).reshape(-1, 2):
            loaded.push_ref(buffers[text[first : first + length].decode()].hal)
        done.deref(rt.HalFence).signal()
        return loaded.ref

    interface = rt.PyModuleInterface("io_parameters", lambda _: None)
    interface.export("load", "0rIrrrIiirrr_r", load)
    return interface.create()
