"""A model on many machines, with Ray. It is compiled once, here, and the workers get it from Ray's object store."""

from __future__ import annotations

import pickle
from importlib.util import find_spec
from typing import Any

import numpy as np

from supple.errors import SuppleValueError, UnsupportedError
from supple.llm.settings import Settings, count
from supple.runtime.threads import set_num_threads
from supple.serving.app import check_key, create_app
from supple.serving.models import Model, open_model
from supple.serving.writer import MAX_QUEUED, Writer

if find_spec("ray") is None:
    raise UnsupportedError('this needs Ray: pip install "supple[ray]"')

import ray
from ray import serve

__all__ = ["deployment", "map_texts"]

_BATCH = 64


def _shared(model: Model) -> list[Any]:
    """In a list, which Ray passes as it is. A worker that starts again can then fetch the model again."""
    return [ray.put(np.frombuffer(pickle.dumps(model, protocol=5), np.uint8))]


def _fetched(shared: list[Any], cpus: int) -> Model:
    set_num_threads(cpus)
    model: Model = pickle.loads(ray.get(shared[0]))
    return model


def deployment(
    model: str,
    *,
    replicas: int = 1,
    cpus: int = 1,
    quantize: str | None = None,
    max_length: int | None = None,
    api_key: str | None = None,
) -> Any:
    """The server of `supple serve`, for `ray.serve.run`. Each replica has `cpus` threads."""
    check_key(api_key)
    options: dict[str, Any] = {
        "num_replicas": count("replicas", replicas, 1),
        "ray_actor_options": {"num_cpus": count("cpus", cpus, 1)},
    }

    class Supple:
        def __init__(self, shared: list[Any]) -> None:
            self._app = create_app(_fetched(shared, cpus), model, api_key)

        def __serve_build_asgi_app__(self) -> Any:
            return self._app

    limits: dict[str, Any] = {"max_ongoing_requests": MAX_QUEUED, "logging_config": {"enable_access_log": False}}
    return serve.deployment(**options, **limits)(serve.ingress()(Supple)).bind(
        _shared(open_model(model, quantize, max_length))
    )


class _Worker:
    def __init__(self, shared: list[Any], cpus: int, column: str, output: str, options: dict[str, Any]) -> None:
        self._model, self._column, self._output, self._options = _fetched(shared, cpus), column, output, options

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        texts, model = list(map(str, batch[self._column])), self._model
        if not isinstance(model, Writer):
            return {**batch, self._output: model.compute(texts)}
        # All are asked for before any is read, so that they run together.
        streams = [model.generator._answer(text, self._options) for text in texts]
        return {**batch, self._output: np.array(list(map("".join, streams)), object)}


def map_texts(
    dataset: Any,
    model: str,
    column: str = "text",
    output: str = "output",
    *,
    workers: int = 1,
    cpus: int = 1,
    quantize: str | None = None,
    max_length: int | None = None,
    **options: Any,
) -> Any:
    """A Ray dataset with one more column: each text's embedding, or a language model's answer under `options`."""
    Settings.of({}, options)
    workers, cpus = count("workers", workers, 1), count("cpus", cpus, 1)
    if not isinstance(opened := open_model(model, quantize, max_length), Writer) and (opened.is_ranker or options):
        raise SuppleValueError(f"{model} must write or embed texts, and only one that writes takes options")
    return dataset.map_batches(
        _Worker,
        fn_constructor_args=(_shared(opened), cpus, column, output, options),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=cpus,
        batch_size=_BATCH,
    )
