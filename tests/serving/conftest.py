import contextlib
import socket
import threading

import pytest
import uvicorn


@pytest.fixture(scope="module")
def serve():
    """Runs an application on a free port of this machine until the module's tests end, and gives its address."""
    with contextlib.ExitStack() as stack:

        def start(app):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512))
            server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
            (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
            stack.callback(thread.join, 10)
            stack.callback(setattr, server, "should_exit", True)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        yield start
