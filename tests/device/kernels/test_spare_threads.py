"""Workgroups and subgroups past the end of the work write nothing."""

import dataclasses

import numpy as np
import pytest
from reference import gaussian

import ternq_iree as tq
from ternq_iree.core.options import Options
from ternq_iree.frontend.compiled import Compiled
from ternq_iree.kernels.attention.cache import GpuCache
from ternq_iree.runtime import detect


def test_each_element_of_the_cache_is_written_once(target, monkeypatch):
    """6 tokens in layers of 4 leave 2 surplus rows of workgroups, and 3 heads leave spare threads in each."""
    device = detect.require(target).device
    if device.is_cpu:
        pytest.skip("a CPU's grid is exact")

    def count_write(_, rows, start, piece, encoded):
        rows.store(start + piece * 4, rows.load(start + piece * 4, 4) + 0x00010001)

    def update(cache, x):
        return tq.nn.update_cache(cache, tq.nn.rms_norm(x, np.ones(64, np.float32)), x, 0)

    monkeypatch.setattr(GpuCache, "store", count_write)
    function = Compiled(update, Options(dataclasses.replace(device, max_groups=(65535, 4))))
    writes = np.asarray(function(np.zeros((2, 3, 8, 64), np.float16), gaussian(6, 3, 64))).view(np.int16)
    assert (writes[:, :, :6] == 1).all()
    assert not writes[:, :, 6:].any()
