import pytest

from supple.llm import engine


@pytest.fixture
def steps(monkeypatch):
    """The rows and the new tokens of each native call."""
    shapes, run_step = [], engine.run_step

    def counted(step, traits, places, *rest):
        shapes.append((len(places), len(places[0].tokens)))
        return run_step(step, traits, places, *rest)

    monkeypatch.setattr(engine, "run_step", counted)
    return shapes
