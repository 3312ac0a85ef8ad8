"""A `backend` for a module to import if it tests only what happens inside a kernel.

Ray's actor relays to the same kernel process that the process backend starts. What a backend can
change, such as cells, rollback, bridges, refs and confinement, is tested on all three.
"""

import pytest


@pytest.fixture(scope="module", params=["inline", "process"], name="backend")
def without_ray(request):
    return request.param
