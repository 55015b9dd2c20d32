"""`supple serve`."""

from __future__ import annotations

import signal
import socket
import sys
from typing import Annotated

import typer

from supple.cli.generate import LanguageModel, MaxLength, quieten_transformers
from supple.cli.models import Quantize, TargetText
from supple.cli.output import printable, working
from supple.errors import SuppleFileError


def serve(
    name: LanguageModel,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 opens it to other machines.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    quantize: Quantize = None,
    api_key: Annotated[str | None, typer.Option(envvar="SUPPLE_API_KEY", help="What clients must present.")] = None,
    max_length: MaxLength = None,
    target: TargetText = None,
) -> None:
    """Serve a language, embedding or ranking model with OpenAI's HTTP interface.

    \b
    Examples:
      supple serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize w8a8
      supple serve sentence-transformers/all-MiniLM-L6-v2 --port 8001
    """
    quieten_transformers()
    from supple.serving.app import check_key, create_app
    from supple.serving.models import open_model

    check_key(api_key)
    with _bound(host, port) as listener:  # before the wait, in case the port is taken
        with working(f"Loading {name}"):
            app = create_app(open_model(name, quantize, max_length, target), name, api_key)
        import uvicorn

        # Once its requests have ended, uvicorn raises the signal again for the handler that was there before.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        listener.listen(2048)
        address = f"[{host}]" if ":" in host else host
        print(
            printable(f"Serving {name} at http://{address}:{listener.getsockname()[1]}/v1"), file=sys.stderr, flush=True
        )
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, ws="none")).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        if sys.platform != "win32":  # where it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host or "127.0.0.1", port))
    except OSError as error:
        listener.close()
        raise SuppleFileError.of(error, f"cannot listen on {host}:{port}") from None
    return listener
