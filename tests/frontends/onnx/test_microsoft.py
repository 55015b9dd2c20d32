"""The operators that ONNX Runtime's optimiser, quantisers and model builder write."""

import ml_dtypes
import numpy as np
import pytest

import supple
from tests.frontends.onnx.harness import assert_agrees, floats, graph_of, ints, row, session_of

RANDOM = np.random.default_rng(0)
TOKENS, CALLS = "float[n, t, 8] x", [[floats(2, 3, 8)]]
NORM = {"g": floats(8), "b": floats(8)}
KEPT = ints([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]], np.int32)
ROTARY = {"cos": floats(12, 8), "sin": floats(12, 8)}


def codes(*shape, dtype=np.uint8, high=256):
    return RANDOM.integers(0, high, shape).astype(dtype)


def ours(nodes):
    return nodes.replace("ms.", "com.microsoft.")


def case(name, inputs, nodes, calls, **constants):
    return row(name, inputs, ours(nodes), calls, opset=14, **constants)


def grouped(name, attributes, rest=""):
    """A prompt without a past, a further token for sequences of two lengths, and a further chunk."""
    inputs = "float[n, t, 128] x, float[n, 2, p, 16] k, float[n, 2, p, 16] v, int32[n] last, int32 total"
    nodes = f"""y1, y2, y3 = ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, {attributes}>
        (x, "", "", k, v, last, total, cos, sin {rest})"""
    calls = [
        [floats(n, t, 128), floats(n, 2, p, 16), floats(n, 2, p, 16), ints(last, np.int32), ints(p + t, np.int32)]
        for n, t, p, last in [(2, 4, 0, [3, 3]), (2, 1, 5, [5, 3]), (1, 3, 4, [6])]
    ]
    return case(name, inputs, nodes, calls, sinks=floats(4), **ROTARY)


def narrow(bits, zeros):
    name = "z" if zeros else '""'
    nodes = f'y = ms.MatMulNBits<K = 40, N = 5, bits = {bits}, block_size = 16>(x, w, s, {name}, "", b)'
    z = floats(5, 3) if zeros == "float" else codes(5, -(-3 * bits // 8))
    weights = {"w": codes(5, 3, 2 * bits), "s": floats(5, 3) / 2**bits, "z": z, "b": floats(5)}
    return case(f"{bits} bits, {zeros} zero points", "float[n, 40] x", nodes, [[floats(3, 40)]], **weights)


ROWS = [
    case(
        "activations",
        TOKENS,
        "y1 = ms.Gelu(x)  y2 = ms.BiasGelu(x, b)  y3 = ms.FastGelu(x, b)  y4 = ms.QuickGelu<alpha = 1.5>(x)",
        CALLS,
        **NORM,
    ),
    case(
        "norms",
        TOKENS,
        """y1, m1, v1, y2 = ms.SkipLayerNormalization<epsilon = 0.1>(x, x, g, b, g)
        y3, m3, v3, y4 = ms.SkipSimplifiedLayerNormalization(x, y1, g, b)
        y5 = LayerNormalization(x, g, b)  y6 = SimplifiedLayerNormalization<epsilon = 0.5>(x, g)""",
        CALLS,
        **NORM,
    ),
    case(
        "embeddings",
        "int32[n, t] ids, int32[n, t] mask",
        "y1, y2, y3 = ms.EmbedLayerNormalization(ids, mask, words, places, kinds, g, b, mask)",
        [[codes(2, 5, dtype=np.int32, high=9), KEPT]],
        words=floats(9, 8),
        places=floats(6, 8),
        kinds=floats(2, 8),
        **NORM,
    ),
    case(
        "fused products",
        "float[n, 2, 4, 4] x, float[m, 4] a",
        """y1 = ms.FusedConv<activation = "Clip", activation_params = [-1.0, 2.0], pads = [1, 1, 1, 1]>(x, w, b, x)
        y2 = ms.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>(a, a)
        y3 = ms.FusedMatMul<alpha = 0.5, transA = 1, transBatchA = 1, transBatchB = 1>(x, x)""",
        [[floats(3, 2, 4, 4), floats(3, 4)]],
        w=floats(2, 2, 3, 3),
        b=floats(2),
    ),
    case(
        "attention",
        f"{TOKENS}, int32[n, s] mask, float[2, n, 2, p, 4] past, int32[n] ends, int32[e] bounds",
        """y1, y2 = ms.Attention<num_heads = 2, unidirectional = 1>(x, w, b, mask, past)
        y3 = ms.Attention<num_heads = 2, qkv_hidden_sizes = [4, 4, 16], scale = 0.3>(x, w, b, ends)
        y4 = ms.Attention<num_heads = 1, unidirectional = 1>(x, w, b, bounds)""",
        [[floats(2, 3, 8), KEPT, floats(2, 2, 2, 2, 4), ints([3, 1], np.int32), ints([3, 2, 0, 0], np.int32)]],
        w=floats(8, 24) / 3,
        b=floats(24),
    ),
    case(
        "attention of many heads",
        f"{TOKENS}, int32[n, s] mask, float[n, 2, p, 4] past, float[1, 2, t, s] added",
        """y1, y2, y3 = ms.MultiHeadAttention<num_heads = 2>(x, x, x, b, mask, added, past, past)
        y4 = ms.MultiHeadAttention<num_heads = 2>(x, past, past)""",
        [[floats(2, 3, 8), KEPT, floats(2, 2, 2, 4), floats(1, 2, 3, 5)]],
        b=floats(24),
    ),
    case(
        "rotary embedding",
        "float[n, t, 32] x, int64[n, t] at, int64[1] first",
        """y1 = ms.RotaryEmbedding(x, at, cos, sin)
        y2 = ms.RotaryEmbedding<interleaved = 1, num_heads = 1, rotary_embedding_dim = 16>(x, first, cos, sin)""",
        [[floats(2, 3, 32), codes(2, 3, dtype=np.int64, high=12), ints([4])]],
        **ROTARY,
    ),
    grouped("grouped queries", "do_rotary = 1, local_window_size = 3"),
    grouped("grouped queries with sinks", "softcap = 2.0, scale = 0.2", ', "", "", sinks'),
    case(
        "quantised embeddings",
        "int32[n, t] ids",
        'y1, y2 = ms.QEmbedLayerNormalization(ids, "", words, places, "", g, g, ids, s, s, "", s, s, z, z, "", z, z)',
        [[KEPT]],
        words=codes(2, 8),
        places=codes(6, 8),
        g=codes(8),
        s=np.float32(0.01),
        z=np.uint8(100),
    ),
    narrow(4, None),
    narrow(4, "packed"),
    narrow(4, "float"),
    narrow(8, "packed"),
    narrow(2, None),
    case(
        "tables of 4 bits",
        "int64[n] at",
        """y1 = ms.GatherBlockQuantized<block_size = 16>(bytes, at, s, z)
        tied = Reshape(blocks, flat)  y2 = ms.GatherBlockQuantized<block_size = 16>(tied, at, s)
        y3 = ms.GatherBlockQuantized<block_size = 16>(nibbles, at, s, offsets)""",
        [[ints([3, 0, -1])]],
        bytes=codes(4, 24),
        blocks=codes(4, 3, 8),
        flat=ints([4, 24]),
        z=codes(4, 2),
        s=floats(4, 3),
        nibbles=(codes(4, 48, dtype=np.int8, high=16) - 8).astype(ml_dtypes.int4),
        offsets=(codes(4, 3, dtype=np.int8, high=16) - 8).astype(ml_dtypes.int4),
    ),
    row(
        "weights of 4 bits",
        "float[n, 5] x",
        "w = DequantizeLinear<axis = 0, block_size = 2>(q, s)  y = MatMul(x, w)",
        [[floats(2, 5)]],
        q=codes(5, 3, high=16).astype(ml_dtypes.uint4),
        s=floats(3, 3),
    ),
    case(
        "integer products",
        f"{TOKENS}, uint8[m, 8] a",
        """y1 = ms.DynamicQuantizeMatMul(x, w, s, z, s)  q, qs, qz = DynamicQuantizeLinear(x)
        y2 = ms.MatMulIntegerToFloat(q, w, qs, s, qz, z)  y3 = ms.QGemm<alpha = 0.5>(a, qs, qz, w, s, z, c)
        y4 = ms.QAttention<num_heads = 2>(q, w, s, qs, s, "", qz, z)""",
        [[floats(2, 3, 8), codes(3, 8)]],
        w=codes(8, 24, high=128),
        s=floats(24) / 100,
        z=codes(24, high=128),
        c=codes(24, dtype=np.int32),
    ),
]


@pytest.mark.parametrize(("model", "calls"), ROWS)
def test_operator(model, calls):
    assert_agrees(model, *calls, tolerance=1e-4)


def test_operators_on_codes_are_within_one_step():
    nodes = """y1 = ms.QLinearAdd(x, s, z, y2, t, z, t, z)  y2 = ms.QLinearSigmoid(x, s, z, u, "")
        y3 = ms.QLinearMul(x, s, z, x, s, z, t, z)  y4 = ms.QLinearLeakyRelu<alpha = 0.2>(x, s, z, t, z)
        y5 = ms.QLinearSoftmax<axis = 1, opset = 13>(x, s, z, u, zero)
        y6 = ms.QLinearAveragePool<kernel_shape = [2, 2], channels_last = 1>(x, s, z, s, z)
        y7 = ms.QLinearGlobalAveragePool(x, s, z, s, z)  y8 = ms.QLinearConcat<axis = 1>(t, z, x, s, z, x, t, z)
        y9 = ms.QLinearWhere(c, x, s, z, x, t, z, t, z)  y10 = ms.NhwcMaxPool<kernel_shape = [2, 2]>(x)
        y11 = ms.QLinearConv<channels_last = 1>(x, s, z, w, u, z, t, z)"""
    scales = {"s": np.float32(0.03), "t": np.float32(0.07), "u": np.float32(1 / 256)}
    constants = {"z": np.uint8(120), "zero": np.uint8(0), "c": floats(4) > 0, "w": codes(2, 4, 2, 2), **scales}
    model, x = graph_of("uint8[n, 3, 4, 4] x", ours(nodes), **constants), codes(2, 3, 4, 4)
    for actual, expected in zip(supple.compile(model)(x), session_of(model)(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1, strict=True)


def test_an_lstm_with_8_bit_weights():
    """ONNX Runtime also rounds the inputs and states, so its results are that far off."""
    nodes = 'y1, y2 = ms.DynamicQuantizeLSTM<hidden_size = 3>(x, w, r, "", "", "", "", "", s, z, s, z)'
    weights = {"w": codes(1, 8, 12), "r": codes(1, 3, 12), "s": np.float32([0.002]), "z": np.uint8([128])}
    assert_agrees(graph_of(TOKENS, ours(nodes), **weights), *CALLS, tolerance=0.01)


def test_4_bit_integers_are_only_dequantised():
    model = graph_of("float[2] x", "y = QuantizeLinear(x, s, z)", s=np.float32(1), z=np.zeros((), ml_dtypes.int4))
    with pytest.raises(NotImplementedError, match="QuantizeLinear on 4-bit integers"):
        supple.compile(model)
