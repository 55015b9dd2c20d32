"""Folders, saved files, chat and the command."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import supple
from supple.cli import main
from supple.cli.output import printable
from supple.llm.compiling import sources
from supple.llm.text import Text, Transcript
from tests.llm.models import byte_tokenizer, compiled, expected_tokens, small_llama

WHY = [{"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder, the generator that opening it has put into a cache, and its answer to `WHY` in transformers."""
    folder, tokenizer, model = tmp_path_factory.mktemp("model"), byte_tokenizer(), small_llama(vocab_size=256)
    model.generation_config.update(repetition_penalty=1.3, do_sample=True, top_k=1)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    answer = expected_tokens(model.float(), torch.tensor([tokenizer.encode("Q: Why? A:")]), 30)[0, 10:]
    return folder, supple.Generator(folder), tokenizer.decode(answer)


def text_of(template=None):
    return Text(byte_tokenizer().backend_tokenizer.to_str(), template, {"bos_token": "<"})


def test_chat_is_under_the_template_and_the_whole_configuration(stored):
    _, generator, answer = stored
    assert generator.chat(WHY, max_new_tokens=30) == answer
    assert "".join(generator.chat(WHY, stream=True, max_new_tokens=30)) == answer
    assert generator.chat(WHY, max_new_tokens=30, top_k=None, seed=0) != answer
    stop = answer[9:12]
    assert generator.chat(WHY, stop_strings=[stop]) == answer[: answer.index(stop)]
    assert generator._engine.pool.held == 0


@pytest.mark.parametrize(
    ("text", "stops", "pieces"),
    [
        ("a€é", (), ["a", "", "", "€", "", "\ufffd"]),
        ("abac.", ["ac", "b!"], ["", "a", "b", "", ""]),
        ("xab", ["ab"], ["x", "", "a"]),
    ],
)
def test_text_is_held_back_until_it_is_whole_and_no_stop(text, stops, pieces):
    tokens, transcript = text_of().encode(text)[:-1], Transcript(text_of(), stops)
    assert [*map(transcript.add, tokens), transcript.finish()] == pieces


def test_a_template_has_what_transformers_gives_it_and_no_more():
    template = "{{ bos_token }}{% for x in messages %}{% generation %}{{ x | tojson }}{% endgeneration %}{% break %}"
    text = text_of(template + "{% endfor %}")
    assert text.decode(text.encode_chat([{"role": "é{{ 1 }}"}, *WHY])) == '<{"role": "é{{ 1 }}"}'
    for template, messages, message in (
        ("{{ raise_exception('roles must alternate') }}", WHY, "refuses the messages: roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", WHY, "unsafe"),
        (None, WHY, "has no chat template"),
        ("", "Why?", "messages must be a list"),
        ("", [], "there are no messages"),
        ("{{ messages[0].content }}", [{"role": "user", "content": "\ud800"}], "not valid Unicode"),
    ):
        with pytest.raises(supple.SuppleError, match=message):
            text_of(template).encode_chat(messages)
    with pytest.raises(supple.SuppleError, match="came with no tokenizer"):
        compiled("llama")[0].chat(WHY)


def test_a_saved_file_and_a_second_start_need_neither_torch_nor_transformers(stored, tmp_path):
    folder, generator, answer = stored
    generator.save(tmp_path / "model.supple")
    code = f"""import sys, supple
for opened in supple.load(sys.argv[1]), supple.Generator(sys.argv[1]), supple.Generator(sys.argv[2]):
    assert opened.chat({WHY}, max_new_tokens=30) == {answer!a}
assert not {{"torch", "transformers", "supple.compiler", "ml_dtypes"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.supple", folder], check=True)
    assert pickle.loads(pickle.dumps(generator)).chat(WHY, max_new_tokens=30) == answer
    with pytest.raises(supple.SuppleError, match="is compiled already"):
        supple.Generator(tmp_path / "model.supple", quantize="int8")


def test_the_first_format_opens_without_its_code():
    """The expected values are transformers'."""
    generator = supple.load(Path(__file__).parent.parent / "samples" / "version_1_generator.supple")
    assert generator.max_length == 32
    assert generator.generate([5, 6, 7], 6, num_beams=2).tolist() == [5, 6, 7, 18, 41, 14, 41, 55, 60]
    assert generator.chat(WHY, max_new_tokens=6) == "\ufffd\ufffd<\ufffd\x0e\x18"


def test_the_cache_sees_a_changed_file(stored, monkeypatch, tmp_path):
    def compiling(*_):
        raise supple.SuppleError("compiled")

    monkeypatch.setattr(sources, "build_source", compiling)
    folder = stored[0]
    supple.Generator(folder)
    for arguments in ((folder, 50), (folder, None, "int8"), (shutil.copytree(folder, tmp_path / "copy"),)):
        with pytest.raises(supple.SuppleError, match="compiled"):
            supple.Generator(*arguments)
    (folder / "chat_template.extra").touch()
    with pytest.raises(supple.SuppleError, match="compiled"):
        supple.Generator(folder)
    os.remove(folder / "chat_template.extra")


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(["generate", *map(str, arguments)])
    return caught.value.code, *capsys.readouterr()


def test_the_command_answers_in_the_chat_template(stored, capsys):
    code, out, err = run(capsys, stored[0], "Why?", "-n", 30)
    assert (code, out) == (0, "\t".join(map(printable, stored[2].split("\t"))) + "\n")
    assert re.search(r"10 prompt tokens in [\d.]+ s, 30 new at [\d.]+ tokens/s\n$", err)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("", [""], "the prompt is empty"),
        ("", ["Hi", "--top-p", 2], "top_p must be"),
        ("", ["Hi"], "cannot load a language model"),
        ("none.gguf", ["Hi"], "cannot read"),
    ],
)
def test_bad_input_is_one_line(name, arguments, message, tmp_path, capsys):
    code, out, err = run(capsys, tmp_path / name, *arguments)
    assert (code, out) == (1, "") and err.startswith(f"error: {message}") and err.count("\n") == 1
