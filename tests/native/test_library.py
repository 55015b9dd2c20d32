import pytest

from supple.native import jit, library


@pytest.fixture
def compiles(monkeypatch):
    calls = []
    monkeypatch.setattr(jit, "compile_object", lambda text: calls.append(text) or b"code")
    return calls


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_the_cache_is_used_unless_it_is_damaged(tmp_path, monkeypatch, compiles, damage):
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path))
    assert library.runtime_object() == library.runtime_object() == b"code"
    assert len(compiles) == 1
    (entry,) = (tmp_path / "runtime").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert library.runtime_object() == library.runtime_object() == b"code"
    assert len(compiles) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch, compiles):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path / "file"))
    assert library.runtime_object() == b"code"


def test_code_that_others_can_write_is_not_loaded(tmp_path, monkeypatch, compiles):
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path))
    library.runtime_object()
    next((tmp_path / "runtime").iterdir()).chmod(0o664)
    library.runtime_object()
    tmp_path.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        library.runtime_object()
    assert len(compiles) == 3


def test_a_cache_that_is_off_is_not_made(tmp_path, monkeypatch, compiles):
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SUPPLE_NO_CACHE", "1")
    assert library.runtime_object() == b"code"
    assert not any(tmp_path.iterdir())
