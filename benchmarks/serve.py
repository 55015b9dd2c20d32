"""`supple serve` beside llama.cpp's server, at 1, 8 and 64 clients. docs/serving.md explains the method."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import llama_peer
import numpy as np
import psutil
from huggingface_hub import snapshot_download

MODEL, NEW, MAX_LENGTH, CLIENTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48, 256, (1, 8, 64)
TYPES = {"none": "BF16", "w8a8": "Q8_0", "w4a8": "Q4_0"}
WORDS = Path(__file__).with_name("public_domain.txt").read_text().split()


@dataclass(frozen=True)
class Answer:
    text: str
    first: float  # seconds to its first token
    last: float


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    process: psutil.Process

    def request(self, number: int, new: int = NEW) -> aiohttp.client._RequestContextManager:
        """Each number has a prompt of its own, of 10 to 60 words."""
        words = np.resize(np.roll(WORDS, -13 * number), 10 + number * 29 % 51)
        messages = [{"role": "user", "content": f"{number}. Go on with this story: {' '.join(words)}"}]
        options = {"max_tokens": new, "temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
        return self.session.post("/v1/chat/completions", json={"messages": messages, "stream": True, **options})

    async def ask(self, number: int, new: int = NEW) -> Answer:
        start, times, text = time.perf_counter(), [], ""
        async with self.request(number, new) as response:
            async for line in response.content:
                if line.startswith(b"data: {") and (chunk := json.loads(line[6:]))["choices"]:
                    piece = chunk["choices"][0]["delta"].get("content") or ""
                    times, text = times + [time.perf_counter() - start] * bool(piece), text + piece
        assert chunk["usage"]["completion_tokens"] == new
        return Answer(text, min(times, default=0), time.perf_counter() - start)

    async def load(self, clients: int, numbers: itertools.count, seconds: float) -> tuple[list[Answer], float]:
        """Each client asks again as soon as it has its answer, at least twice."""
        start, answers = time.perf_counter(), []

        async def user() -> None:
            for turn in itertools.count():
                if turn > 1 and time.perf_counter() - start > seconds:
                    return
                answers.append(await self.ask(next(numbers)))

        await asyncio.gather(*(user() for _ in range(clients)))
        return answers, time.perf_counter() - start


@contextlib.asynccontextmanager
async def running(*command: object) -> AsyncIterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"connector": aiohttp.TCPConnector(limit=0, force_close=True), "raise_for_status": True}
    with subprocess.Popen([*map(str, command), "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", **options) as session:
                while process.poll() is None:
                    with contextlib.suppress(aiohttp.ClientError):
                        (await session.get("/health")).close()
                        break
                    await asyncio.sleep(0.2)
                await (client := Client(session, psutil.Process(process.pid))).ask(0)
                yield client
        finally:
            process.terminate()


async def compare(name: str, client: Client, seconds: float) -> None:
    numbers = itertools.count(1)
    for clients in CLIENTS:
        answers, taken = await client.load(clients, numbers, seconds)
        first, last = np.median([x.first for x in answers]), np.percentile([x.last for x in answers], 99)
        print(f"{name:<12}{clients:>8}{len(answers) * NEW / taken:>10.0f}{first * 1e3:>18.0f}{last:>20.2f}", flush=True)


async def check(client: Client, minutes: float) -> None:
    """Eight users alone and together, streams that are abandoned, and a long load."""
    for number in range(8):  # so that neither side has prompts to read that the other finds in the cache
        await client.ask(number, 1)
    start, alone = time.perf_counter(), [await client.ask(number, 128) for number in range(8)]
    middle, together = time.perf_counter(), await asyncio.gather(*(client.ask(number, 128) for number in range(8)))
    same = sum(a.text == b.text for a, b in zip(alone, together, strict=True))
    print(
        f"8 users at once: {same} get their own answer, {(middle - start) / (time.perf_counter() - middle):.2f}x sooner"
    )
    for response in await asyncio.gather(*(client.request(number, 100) for number in range(100, 180))):
        response.close()
    print(f"after 80 abandoned streams, the first token takes {(await client.ask(200)).first * 1e3:.0f} ms", flush=True)
    if minutes:
        load, resident = asyncio.ensure_future(client.load(64, itertools.count(1000), minutes * 60)), []
        while not (await asyncio.wait([load], timeout=minutes * 6))[0]:
            resident.append(client.process.memory_info().rss >> 20)
        print(f"{minutes:g} minutes at 64 clients: all {len(load.result()[0])} answers are whole; MiB: {resident}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--quantize", choices=TYPES, default="w8a8")
    parser.add_argument("--seconds", type=float, default=10, help="at least, for each number of clients")
    parser.add_argument(
        "--soak", type=float, default=0, metavar="MINUTES", help="keep 64 clients on Supple for so long"
    )
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    name, rounding = arguments.model, ("--quantize", arguments.quantize) * (arguments.quantize != "none")
    async with running(sys.executable, "-m", "supple", "serve", name, *rounding) as client:
        if not arguments.no_peer:
            print(f"{'':<12}{'clients':>8}{'tokens/s':>10}{'first token, ms':>18}{'99th percentile, s':>20}")
            await compare("Supple", client, arguments.seconds)
        await check(client, arguments.soak)
    if not arguments.no_peer:
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model*.safetensors"]))
        file, slots = llama_peer.gguf_file(folder, Path(name).name, TYPES[arguments.quantize]), max(CLIENTS)
        options = ("-np", slots, "-c", slots * MAX_LENGTH, "-t", len(os.sched_getaffinity(0)), "-fa", "on")
        async with running(llama_peer.server(), "-m", file, "--host", "127.0.0.1", *options) as client:
            await compare("llama.cpp", client, arguments.seconds)


if __name__ == "__main__":
    asyncio.run(main())
