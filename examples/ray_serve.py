"""Serves a chat model from two replicas of a Ray cluster, and asks it a question."""

import json
import sys
import urllib.request

from ray import serve

from supple.ray import deployment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def start(model: str = MODEL, port: int = 8000) -> None:
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(deployment(model, replicas=2, cpus=1, quantize="w8a8"))


def ask(question: str, port: int = 8000) -> str:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 32, "temperature": 0}
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode()) as response:
        return json.load(response)["choices"][0]["message"]["content"]


if __name__ == "__main__":
    start(*sys.argv[1:])
    print(ask("Why is the sky blue?"))
