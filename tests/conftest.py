import os
import tempfile

import pytest

from ternq_iree.devices import TARGETS

pytest.register_assert_rewrite("support")

# A fresh cache, so that every run really compiles.
_cache = tempfile.TemporaryDirectory()
os.environ["TERNQ_CACHE_DIR"] = _cache.name


@pytest.fixture(params=TARGETS)
def target(request):
    from support import need

    need(request.param)
    return request.param
