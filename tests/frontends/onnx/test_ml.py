"""The operators of classical machine learning."""

import json

import numpy as np
import pytest

import supple
from tests.frontends.onnx.harness import assert_agrees, floats, graph_of, ints, row

FEATURES = "float[n, 3] x"
ROWS_OF_FEATURES = [[floats(20, 3)], [np.float32([[0, 0, 0], [0.5, 1, 1], [np.nan, 1, np.nan], [1, np.nan, 0]])]]
FINITE = ROWS_OF_FEATURES[:1]
WORDS = np.array([["b", "a"], ["é", "other"]], object)


def node(outputs, name, inputs="x", **attributes):
    listed = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in attributes.items())
    return f"{outputs} = ai.onnx.ml.{name}<{listed}>({inputs})  "


def forest(prefix, ids, weights):
    """A tree for each kind of split, with two levels, and one that is just a leaf."""
    modes = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
    leaves = [(tree, leaf) for tree in range(6) for leaf in (1, 3, 4)] + [(6, 0)]
    return {
        "nodes_treeids": [tree for tree in range(6) for _ in range(5)] + [6],
        "nodes_nodeids": [*range(5)] * 6 + [0],
        "nodes_modes": [name for mode in modes for name in (mode, "LEAF", mode, "LEAF", "LEAF")] + ["LEAF"],
        "nodes_featureids": [0, 0, 2, 0, 0] * 6 + [0],
        "nodes_values": [0.5, 0.0, 1.0, 0.0, 0.0] * 6 + [0.0],
        "nodes_truenodeids": [2, 0, 3, 0, 0] * 6 + [0],
        "nodes_falsenodeids": [1, 0, 4, 0, 0] * 6 + [0],
        "nodes_missing_value_tracks_true": [0, 0, 1, 0, 0] * 6 + [0],
        f"{prefix}_treeids": [tree for tree, _ in leaves],
        f"{prefix}_nodeids": [leaf for _, leaf in leaves],
        f"{prefix}_ids": (ids * 19)[:19],
        f"{prefix}_weights": weights.tolist(),
    }


def classifier(name, ids, weights, **options):
    nodes = node("y1, y2", "TreeEnsembleClassifier", **forest("class", ids, weights), **options)
    return row(name, FEATURES, nodes, ROWS_OF_FEATURES)


TWO = {"classlabels_int64s": [4, 7]}
ROWS = [
    row(
        "features",
        FEATURES,
        node("y1", "Imputer", imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=0.0)
        + node("y2", "Scaler", offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 1.0])
        + "".join(node(f"y{norm}", "Normalizer", norm=norm) for norm in ("MAX", "L1", "L2"))
        + node("y3", "Binarizer", threshold=0.5)
        + node("y4", "FeatureVectorizer", "x, x", inputdimensions=[2, 4])
        + "y5 = ai.onnx.ml.ArrayFeatureExtractor(x, at)",
        [[floats(4, 3)], [np.zeros((1, 3), np.float32)]],
        at=ints([2, 0]),
    ),
    row(
        "encoders of numbers",
        f"{FEATURES}, int64[n] i",
        node("y1", "OneHotEncoder", "i", cats_int64s=[5, 1, 3])
        + node("y2", "LabelEncoder", keys_floats=[1.0, 0.5], values_int64s=[8, 9])
        + node("y3", "LabelEncoder", "i", keys_int64s=[3, 1], values_strings=["c", "a"], default_string="?"),
        [[ROWS_OF_FEATURES[1][0], ints([1, 2, 3, 9])]],
    ),
    row(
        "encoders of strings",
        "string[n, 2] x",
        "first = Gather<axis = 1>(x, zero)  "
        + node("y1", "OneHotEncoder", "first", cats_strings=["é", "a", "b"])
        + node("y2", "LabelEncoder", keys_strings=["a", "é"], values_floats=[0.5, 2.0], default_float=7.0)
        + node("y3", "CategoryMapper", cats_strings=["a", "b"], cats_int64s=[3, 4])
        + """y4 = TfIdfVectorizer<mode = "TFIDF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 1,
            ngram_counts = [0, 2], ngram_indexes = [0, 1, 2], pool_strings = ["a", "é", "b", "a"],
            weights = [0.5, 2.0, 3.0]>(x)""",
        [[WORDS]],
        zero=ints(0),
    ),
    row(
        "linear models",
        FEATURES,
        "".join(
            node(
                f"y{name}, y{name}_scores",
                "LinearClassifier",
                coefficients=floats(9).tolist(),
                intercepts=floats(3).tolist(),
                classlabels_strings=["a", "b", "c"],
                post_transform=name,
            )
            for name in ("NONE", "SOFTMAX", "LOGISTIC")
        )
        + node("y1", "ZipMap", "ySOFTMAX_scores", classlabels_strings=["a", "b", "c"])
        + node("y2", "LinearRegressor", coefficients=floats(6).tolist(), intercepts=[1.0, 2.0], targets=2)
        + node("y3, y4", "LinearClassifier", coefficients=[1.0, 2.0, 3.0], intercepts=[0.5], classlabels_ints=[4, 7]),
        FINITE,
    ),
    row(
        "regression trees",
        FEATURES,
        "".join(
            node(f"y{how}", "TreeEnsembleRegressor", aggregate_function=how, post_transform=transform, **tables)
            for tables in [
                forest("target", [0, 1], np.abs(floats(19)) / 9) | {"n_targets": 2, "base_values": [0.1, 0.2]}
            ]
            for how, transform in [("SUM", "NONE"), ("AVERAGE", "PROBIT"), ("MIN", "SOFTMAX_ZERO"), ("MAX", "NONE")]
        ),
        ROWS_OF_FEATURES,
    ),
    classifier("many classes", [0, 1, 2, 1], floats(19), classlabels_strings=["a", "b", "c"], post_transform="SOFTMAX"),
    classifier("a class without a score", [0, 2], -np.abs(floats(19)), classlabels_int64s=[5, 6, 7]),
    classifier("one probability", [0], np.abs(floats(19)) / 11, **TWO),
    classifier("one margin", [0], floats(19), base_values=[0.3], post_transform="LOGISTIC", **TWO),
]


@pytest.mark.parametrize(("model", "calls"), ROWS)
def test_operator(model, calls):
    assert_agrees(model, *calls, tolerance=1e-4)


def test_strings_and_maps_survive_saving(tmp_path):
    nodes = (
        node("y1", "LabelEncoder", keys_strings=["a", "b"], values_strings=["one", "two"])
        + node("scores", "LabelEncoder", keys_strings=["a"], values_floats=[0.5], default_float=2.0)
        + node("y2", "ZipMap", "scores", classlabels_int64s=[3, 5])
    )
    supple.compile(graph_of("string[n, 2] x", nodes)).save(tmp_path / "model.supple")
    words, maps = (executable := supple.load(tmp_path / "model.supple"))(WORDS[:1])
    assert (words.tolist(), maps) == ([["two", "one"]], [{3: 2.0, 5: 0.5}])
    with pytest.raises(TypeError, match="expected an array of strings"):
        executable(ints([[1, 2]]))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [("y = Identity(x)", "cannot return these strings"), ("y = Cast<to = 7>(x)", "numbers from strings")],
)
def test_a_string_is_never_taken_for_its_code(nodes, message):
    with pytest.raises(NotImplementedError, match=message):
        supple.compile(graph_of("string[n] x", nodes))


def test_a_tree_that_is_no_tree_is_refused():
    tables = forest("target", [0], floats(19)) | {"n_targets": 1}
    with pytest.raises(ValueError, match="has a cycle"):
        supple.compile(
            graph_of(FEATURES, node("y", "TreeEnsembleRegressor", **tables | {"nodes_truenodeids": [0] * 31}))
        )
    executable = supple.compile(graph_of("float[n, m] x", node("y", "TreeEnsembleRegressor", **tables)))
    with pytest.raises(IndexError, match="a tree's feature"):
        executable(np.zeros((1, 2), np.float32))


def test_equal_votes_go_to_the_first_class_in_whatever_order_they_come():
    count, wrong = 102, []
    for seed in range(4):
        trees, zeros = list(range(count)), [0] * count
        votes = np.random.default_rng(seed).permutation(np.arange(count) % 3).tolist()
        tables = {f"nodes_{name}": zeros for name in ("nodeids", "featureids", "truenodeids", "falsenodeids")}
        tables |= {"nodes_treeids": trees, "nodes_modes": ["LEAF"] * count, "nodes_values": [0.0] * count}
        tables |= {"class_treeids": trees, "class_nodeids": zeros, "class_ids": votes, "class_weights": [0.01] * count}
        nodes = node("y1, y2", "TreeEnsembleClassifier", classlabels_int64s=[5, 6, 7], **tables)
        labels, scores = supple.compile(graph_of(FEATURES, nodes))(floats(9, 3))
        wrong += [seed] * bool((labels != 5).any() or np.ptp(scores))
    assert not wrong
