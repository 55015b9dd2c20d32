import os
from importlib import metadata

import pytest

POCL = metadata.distribution("pyopencl").locate_file("pyopencl/.libs/pocl.icd")
"""What `tools/install_pocl.py` installs. The machine's other drivers are left out, unless OCL_ICD_VENDORS is set."""


@pytest.fixture(scope="session", autouse=True)
def _quick_builds(tmp_path_factory):
    """PoCL takes seconds to optimise each kernel, so it does not unless PYOPENCL_BUILD_OPTIONS is set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYOPENCL_BUILD_OPTIONS", os.environ.get("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable"))
        patch.setenv("OCL_ICD_VENDORS", os.environ.get("OCL_ICD_VENDORS", str(POCL)))
        patch.setenv("PYOPENCL_NO_CACHE", "1")
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        yield
