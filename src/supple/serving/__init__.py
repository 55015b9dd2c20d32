"""An HTTP server with OpenAI's interface. See docs/serving.md."""

from importlib.util import find_spec

from supple.errors import UnsupportedError

if not all(map(find_spec, ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn"))):
    raise UnsupportedError('serving needs more packages: pip install "supple[serve]"')
