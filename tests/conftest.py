import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUPPLE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("SUPPLE_NO_CACHE", raising=False)
        yield
