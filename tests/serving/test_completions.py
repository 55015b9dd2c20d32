"""A language model behind the server, through OpenAI's own client."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch

from supple.cli import main
from supple.llm import engine
from supple.serving import writer
from supple.serving.app import create_app
from supple.serving.models import open_model
from tests.llm.models import byte_tokenizer, expected_tokens, small_llama

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
KEY, END = "secret", 256
WHY = {"model": "any", "messages": [{"role": "user", "content": "Why?"}]}


@pytest.fixture(scope="module")
def site(tmp_path_factory, serve):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    model = small_llama(vocab_size=257, eos_token_id=END, tie_word_embeddings=False)
    model.lm_head.weight.data[END] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    opened = open_model(str(folder), max_length=512)
    url = serve(create_app(opened, "tiny/model", KEY))

    def expected(text, new):
        return expected_tokens(model, torch.tensor([tokenizer.encode(text)]), new)[0, len(text) :]

    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
    return SimpleNamespace(**locals())


def ask(site, path, body=None, key=KEY, **headers):
    connection = http.client.HTTPConnection(site.url.removeprefix("http://"))
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}", **headers})
    return connection


def answer(*args, **options):
    response = ask(*args, **options).getresponse()
    return response.status, response.read().decode()


def until(condition):
    for _ in range(2000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never came about")


@pytest.fixture
def gate(site, monkeypatch):
    """Each step of the engine takes one pass."""
    passes, run_step = threading.Semaphore(0), engine.run_step
    monkeypatch.setattr(engine, "run_step", lambda *args: passes.acquire() and run_step(*args))
    yield passes
    passes.release(10**5)


def test_the_answer_is_that_of_transformers_whole_and_streamed(site):
    text, create = site.tokenizer.decode(site.expected("Q: Why? A:", 40)), site.client.chat.completions.create
    whole = create(**WHY, temperature=0, max_completion_tokens=40)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.model) == (10, 40, "tiny/model")
    *chunks, last = create(**WHY, max_tokens=40, stream=True, stream_options={"include_usage": True})
    assert "".join(x.choices[0].delta.content for x in chunks) == text and last.usage == whole.usage
    assert [x.choices[0].delta.role for x in chunks[:2]] == ["assistant", None]
    assert [x.choices[0].finish_reason for x in chunks[-2:]] == [None, "length"]
    stop = text[20:23]
    for stream in (False, True):
        found = create(**WHY, stop=["never", stop], stream=stream)
        choices = [x.choices[0] for x in found] if stream else found.choices
        assert "".join((x.delta if stream else x.message).content for x in choices) == text[: text.index(stop)]
        assert choices[-1].finish_reason == "stop"
    ended = create(**WHY, logit_bias={END: 100})
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason, ended.usage.completion_tokens) == (
        "",
        "stop",
        1,
    )


def test_completions_of_several_prompts(site):
    found = site.client.completions.create(model="any", prompt=["ab", "cde"], n=2, echo=True)
    texts = [prompt + site.tokenizer.decode(site.expected(prompt, 16)) for prompt in ("ab", "ab", "cde", "cde")]
    assert [(x.index, x.text) for x in found.choices] == list(enumerate(texts)) and found.usage.total_tokens == 5 + 64
    tokens = site.client.completions.create(model="any", prompt=site.tokenizer.encode("ab"), stream=True)
    assert "ab" + "".join(x.choices[0].text for x in tokens) == texts[0]


def test_seeds_and_penalties(site):
    def texts(**options):
        return [x.message.content for x in site.client.chat.completions.create(**WHY, max_tokens=30, **options).choices]

    first = texts(temperature=1.5, seed=-1, n=2)
    assert first == texts(temperature=1.5, seed=-1, n=2) != texts(temperature=1.5, seed=0, n=2) and len(set(first)) == 2
    assert texts(temperature=2, top_p=0) == texts()
    tokens = site.tokenizer.encode("Q: Why? A:")
    for _ in range(30):
        counts = torch.tensor(tokens[10:], dtype=torch.int64).bincount(minlength=257)
        tokens.append((site.model(torch.tensor([tokens])).logits[0, -1] + counts - 0.5 * (counts > 0)).argmax().item())
    assert texts(frequency_penalty=-1, presence_penalty=0.5) == [site.tokenizer.decode(tokens[10:])] != texts()


def test_log_probabilities(site):
    tokens = torch.cat([torch.tensor(site.tokenizer.encode("Q: Why? A:")), site.expected("Q: Why? A:", 5)])
    likeliest = site.model(tokens[None]).logits[0, 9:-1].log_softmax(1).topk(3).values.flatten().tolist()
    (chat,) = site.client.chat.completions.create(**WHY, max_tokens=5, logprobs=True, top_logprobs=3).choices
    assert [y.logprob for x in chat.logprobs.content for y in x.top_logprobs] == pytest.approx(likeliest, abs=1e-4)
    assert bytes(y for x in chat.logprobs.content for y in x.bytes).decode(errors="replace") == chat.message.content
    (plain,) = site.client.completions.create(model="any", prompt="Q: Why? A:", max_tokens=5, logprobs=2).choices
    assert plain.logprobs.token_logprobs == pytest.approx(likeliest[::3], abs=1e-4)
    assert plain.logprobs.text_offset[0] == 10 and {len(x) for x in plain.logprobs.top_logprobs} == {2}


def test_a_schema_is_followed(site):
    fields = {"size": {"enum": ["small", "large"]}, "count": {"type": "integer", "minimum": 1, "maximum": 99}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}
    for choice in site.client.chat.completions.create(**WHY, response_format=wanted, temperature=2, n=5).choices:
        order = json.loads(choice.message.content)
        assert order["size"] in ("small", "large") and 1 <= order["count"] <= 99 and choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("chat/completions", b"{", 400, "the body: Invalid JSON"),
        ("chat/completions", b"[" * 10**5, 400, "the body"),
        ("chat/completions", {"messages": []}, 400, "messages: List should have at least 1"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages"),
        ("chat/completions", {**WHY, "temperature": 3}, 400, "temperature: Input should be less than or equal to 2"),
        ("chat/completions", {**WHY, "max_tokens": "5"}, 400, "max_tokens"),
        ("chat/completions", {**WHY, "max_tokens": 503, "stream": True}, 400, "does not fit in max_length=512"),
        ("chat/completions", {**WHY, "logit_bias": {"257": 1}}, 400, "token 257, outside"),
        ("chat/completions", {**WHY, "tools": [{}]}, 400, "does not call tools"),
        ("chat/completions", {**WHY, "response_format": {"type": "json_schema"}}, 400, "needs a schema"),
        (
            "chat/completions",
            {**WHY, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
            400,
            "response_format: .*colour",
        ),
        ("completions", {"prompt": "a" * 600}, 400, "600 tokens"),
        ("completions", {"prompt": "a" * 10**6}, 400, "1,000,000 characters"),
        ("completions", {"prompt": ""}, 400, "the prompt is empty"),
        ("completions", {"prompt": [10**30]}, 400, "input_ids"),
        ("completions", {"prompt": ["a"] * 40, "n": 2}, 400, "at most 64 answers"),
        ("embeddings", {"input": "a"}, 400, "only writes text"),
        ("nothing", {}, 404, "Not Found"),
        ("completions", None, 405, "Not Allowed"),
    ],
    ids=lambda x: str(x)[-30:],
)
def test_bad_requests(site, path, body, status, message):
    found, text = answer(site, f"/v1/{path}", body)
    assert found == status and re.search(message, json.loads(text)["error"]["message"])


def test_a_large_body_is_refused_before_it_is_read(site):
    assert answer(site, "/v1/completions", b"", **{"Content-Length": str(1 << 30)})[0] == 413


def test_only_health_is_open(site):
    assert answer(site, "/health", key="") == (200, '{"status":"ok"}')
    for path, body in (("/metrics", None), ("/v1/models", None), ("/v1/completions", {}), ("/nothing", None)):
        assert {answer(site, path, body, key=key)[0] for key in ("", "secre", "é")} == {401}
    assert [x.id for x in site.client.models.list()] == [site.client.models.retrieve("tiny/model").id] == ["tiny/model"]
    site.client.completions.create(model="any", prompt="a")
    assert re.search(r'supple_requests_total\{path="/v1/completions",status="200"\} [1-9]', answer(site, "/metrics")[1])


def test_users_share_steps_and_get_what_they_get_alone(site, gate, monkeypatch):
    rows, run_step = [], engine.run_step
    monkeypatch.setattr(engine, "run_step", lambda *args: rows.append(len(args[2])) or run_step(*args))
    prompts = ["word " * count for count in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda x: site.client.completions.create(model="any", prompt=x, max_tokens=30), prompts)
        until(lambda: sum(site.opened.load) == 8)
        gate.release(1000)
        assert [x.choices[0].text for x in found] == [site.tokenizer.decode(site.expected(x, 30)) for x in prompts]
    assert max(rows) == 8


def test_a_full_queue_refuses_and_hanging_up_frees_it(site, gate, monkeypatch):
    monkeypatch.setattr(writer, "MAX_QUEUED", 6)
    request = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
    connections = [ask(site, "/v1/completions", {**request, "stream": at % 2 == 0}) for at in range(6)]
    until(lambda: sum(site.opened.load) == 6)
    assert answer(site, "/v1/completions", request)[0] == 429
    for connection in connections:
        connection.close()
    until(lambda: all(x.is_done for job in list(site.opened._jobs) for x in job.searches))
    gate.release(2)
    until(lambda: site.opened.load == (0, 0) and not site.opened._jobs)
    assert site.opened.generator._engine.pool.held == 0


def test_the_command_finishes_its_requests_on_sigterm_and_logs_no_prompt(site):
    command = [sys.executable, "-m", "supple", "serve", site.folder, "--port", "0", "--max-length", "512"]
    with subprocess.Popen(command, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stdout.readline())[0]
            request = {
                "model": "any",
                "prompt": "private",
                "max_tokens": 500,
                "n": 8,
                "extra_body": {"ignore_eos": True},
            }
            stream = openai.OpenAI(base_url=url, api_key="none").completions.create(**request, stream=True)
        finally:
            process.send_signal(signal.SIGTERM)
        assert [x.choices[0].finish_reason for x in stream].count("length") == 8
        assert process.wait(30) == 0 and process.stdout.read() == ""


@pytest.mark.parametrize(("option", "message"), [("--api-key", "an API key must be"), ("--port", "cannot listen on")])
def test_the_command_refuses_at_once(site, option, message, capsys):
    with pytest.raises(SystemExit):
        main(["serve", "nothing", option, site.url.rpartition(":")[2] if option == "--port" else ""])
    assert capsys.readouterr().err.startswith(f"error: {message}")
