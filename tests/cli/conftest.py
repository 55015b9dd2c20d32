import json
from typing import NamedTuple

import numpy as np
import pytest

import supple
from supple.cli import main
from tests.deployed import INPUTS, encoder


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def data(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder that holds the encoder as model.json and model.supple, and its inputs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.json").write_text(supple.save_json(encoder()))
    supple.compile(encoder()).save("model.supple")
    arrays = dict(zip(("ids", "mask", "segments"), INPUTS, strict=True))
    np.savez_compressed("inputs.npz", **arrays)
    for name, array in arrays.items():
        np.save(name, array)

    def call(command: str) -> Outcome:
        with pytest.raises(SystemExit) as caught:
            main(command.split())
        return Outcome(caught.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def known_limits(monkeypatch):
    """Measuring the machine takes seconds."""
    from supple import profiling

    monkeypatch.setattr(profiling, "measure_limits", lambda target: profiling.Limits(1e11, 1e10))
