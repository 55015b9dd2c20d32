import gc

import pytest


def pytest_collection_finish():
    """No collection of garbage need look through what has been imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUPPLE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("SUPPLE_NO_CACHE", raising=False)
        yield
