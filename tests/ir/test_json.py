"""The stored samples are never regenerated: each is what a release wrote, and has to open for good."""

import json
from pathlib import Path

import numpy as np
import pytest

import supple
import supple.ir.json as format_
from supple.script import parse
from tests.support import assert_same

SAMPLES = Path(__file__).with_name("samples")
TEXT = (SAMPLES / "version_1.json").read_text()
MODULE = parse((SAMPLES / "version_1.txt").read_text())


def edited(change):
    document = json.loads(TEXT, object_hook=lambda node: change(node) or node)
    return json.dumps(document)


@pytest.mark.parametrize("version", [*range(1, format_.VERSION + 1), "1_gpu"])
def test_every_version_opens(version):
    module = supple.load_json((SAMPLES / f"version_{version}.json").read_text())
    assert_same(module, parse((SAMPLES / f"version_{version}.txt").read_text()))


def test_the_first_sample_still_computes():
    exe, x = supple.compile(supple.load_json(TEXT)), np.arange(-8, 4, dtype="float32").reshape(3, 4)
    y = (x + np.arange(1, 5)).sum(1) / 2
    np.testing.assert_array_equal(exe(x, True)[0], y * y)
    np.testing.assert_array_equal(exe(x, False)[0], np.where(y > 0, y, y / 4))
    exe["halvings"](np.array([1, 9, 2], "int32"), out := np.ones(3, "float32"), 2)
    np.testing.assert_array_equal(out, [2, 1, 0])


def test_saving_is_deterministic():
    saved = supple.save_json(MODULE)
    assert json.loads(saved)["version"] == format_.VERSION
    assert supple.save_json(supple.load_json(saved)) == saved


def test_upgrades_run_in_order_from_the_stored_version(monkeypatch):
    def step(name):
        return lambda document: {**document, "attrs": {"steps": [*document["attrs"].get("steps", ()), name]}}

    monkeypatch.setattr(format_, "VERSION", 3)
    monkeypatch.setattr(format_, "UPGRADES", {1: step("first"), 2: step("second")})
    assert supple.load_json(TEXT).attrs["steps"] == ("first", "second")
    assert supple.load_json(TEXT.replace('"version":1', '"version":2')).attrs["steps"] == ("second",)


@pytest.mark.parametrize(("version", "message"), [("99", "99.*newer"), ("0", "0"), ('"1"', "'1'"), ("true", "True")])
def test_other_versions_are_refused_by_name(version, message):
    with pytest.raises(ValueError, match=f"unknown format version {message}"):
        supple.load_json(TEXT.replace('"version":1', f'"version":{version}'))


def test_a_tensor_type_without_a_device_is_unplaced():
    module = supple.load_json(edited(lambda node: node.get("kind") == "tensor" and node.pop("vdevice") and None))
    assert MODULE["main"].params[0].type.vdevice is not None and module["main"].params[0].type.vdevice is None


def test_a_parameter_that_came_later_takes_its_default():
    module = supple.load_json(
        edited(lambda node: node.get("op") == "call_tir" and node["attrs"].pop("tir_vars") and None)
    )
    assert_same(module, MODULE)


PRETTY = json.dumps(json.loads(TEXT), indent="\t", sort_keys=True)
SAVED_AS = {
    "sorted, with tabs": PRETTY,
    "crlf and a mark": "\ufeff" + PRETTY.replace("\n", "\r\n"),
    "utf-16": PRETTY.encode("utf-16"),
    "comments": '// a "model\n# of ours\n' + PRETTY.replace(",\n", ', /* "and\n */ // more\n'),
    "last commas": PRETTY.replace("\n\t]", ", // the last\n\t]"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_people_save_them(text):
    assert_same(supple.load_json(text), MODULE)


def test_a_string_may_look_like_a_comment():
    module = supple.Module().with_attr("url", 'a \\" // b /* c */ #,]')
    assert_same(supple.load_json("// note\n" + supple.save_json(module)), module)


BAD = {
    "cut short": TEXT[: len(TEXT) // 2],
    "malformed or cut": '"' + '\\"/*' * 100_000,
    "not a saved module": "[]",
    "past the limit of 320 levels": "[" * 400 + "]" * 400,
    "nested past the limit": '{"a":' * 100_000,
    "must be text": None,
    "no operator 'absent'": TEXT.replace('"nn.leakyrelu"', '"absent"'),
    "no such operand or attribute as 'beta'": TEXT.replace('"alpha"', '"beta"'),
    "unknown dtype 'int3'": TEXT.replace('"int32"', '"int3"'),
    "takes 16 bytes, but has 19": TEXT.replace('"base64":"', '"base64":"AAAA'),
    "malformed reference to a size": TEXT.replace('"start":0', '"start":{"kind":"size","at":0}', 1),
    "malformed statement": TEXT.replace('"parallel"', '"sideways"'),
    "in sums: .* must not read it": TEXT.replace('"kind":"load","buffer":0', '"kind":"load","buffer":1', 1).replace(
        '"indices":[0,1]', '"indices":[0]', 1
    ),
}


@pytest.mark.parametrize(("message", "text"), BAD.items(), ids=BAD)
def test_bad_input(message, text):
    with pytest.raises(supple.SuppleError, match=message):
        supple.load_json(text)
