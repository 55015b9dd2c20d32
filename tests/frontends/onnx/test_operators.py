"""Operators on symbolic sizes and constant parameters, neither of which ONNX's node tests have."""

import numpy as np
import onnx
import pytest

from tests.frontends.onnx.harness import assert_agrees, floats, ints, row

IMAGE = "float[n, 4, h, w] x"
IMAGES = [floats(2, 4, 6, 7)], [floats(1, 4, 5, 4)]
MATRIX = "float[n, m] x"
MATRICES = [floats(3, 5)], [floats(4, 2)]


def recurrent(name, gates, attributes, outputs):
    weights = {"w": floats(2, 3 * gates, 2), "r": floats(2, 3 * gates, 3), "b": floats(2, 6 * gates)}
    nodes = f'{outputs} = {name}<hidden_size = 3, direction = "bidirectional", {attributes}>(x, w, r, b, lengths)'
    calls = [[floats(4, 2, 2), ints([4, 2], np.int32)], [floats(1, 3, 2), ints([1, 1, 1], np.int32)]]
    return row(name, "float[t, n, 2] x, int32[n] lengths", nodes, calls, **weights)


ROWS = [
    row(
        "same padding",
        IMAGE,
        'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 1], group = 2>(x, w, b)',
        IMAGES,
        w=floats(6, 2, 2, 3),
        b=floats(6),
    ),
    row(
        "transposed convolution",
        IMAGE,
        "y = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, w)",
        IMAGES,
        w=floats(4, 2, 3, 3),
    ),
    row(
        "pools",
        IMAGE,
        """y1, y2 = MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1, storage_order = 1>(x)
        y3 = AveragePool<kernel_shape = [3, 3], auto_pad = "SAME_UPPER", strides = [2, 2]>(x)""",
        IMAGES,
    ),
    row(
        "windows that hang over the end",
        IMAGE,
        """y1 = MaxPool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "VALID", ceil_mode = 1>(x)
        y2 = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)
        y3 = AveragePool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER", ceil_mode = 1>(x)""",
        IMAGES,
    ),
    row(
        "odd exponents",
        "float[n] x, int64[n] e",
        "y = Pow(x, e)",
        [[np.float32([-1, -1, -2, -2, 3]), ints([2**24 + 1, 2**24 + 2, 2**24 + 1, 3, -2])]],
    ),
    row(
        "reductions of nothing",
        MATRIX,
        """y1 = ReduceMax<axes = [1]>(x)  y2 = ReduceMin(x)  y3 = ReduceMean<axes = [1]>(x)  y4 = Hardmax(x)
        i = Cast<to = 6>(x)  y5 = ReduceMax<axes = [1]>(i)  y6 = ReduceMean<axes = [1]>(i)
        y7 = ReduceLogSumExp<axes = [1]>(x)  y8 = Softmax(x)""",
        [[floats(2, 0)], [floats(3, 5)]],
        opset=17,
    ),
    row(
        "resize by scales",
        IMAGE,
        """y1 = Resize<mode = "linear">(x, , s)
        y2 = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , s)""",
        IMAGES,
        s=np.array([1, 1, 2, 1.5], np.float32),
    ),
    row(
        "resize to sizes",
        IMAGE,
        'y = Resize<mode = "cubic", antialias = 1, axes = [2, 3]>(x, , , s)',
        IMAGES,
        s=ints([3, 9]),
    ),
    row(
        "attributes of opset 11",
        IMAGE,
        """y1 = Softmax<axis = 2>(x)  y2, y3 = Split<axis = 1, split = [1, 3]>(x)
        u = Unsqueeze<axes = [0, -1]>(y2)  y4 = Squeeze<axes = [2]>(u)  y5 = ReduceL2<axes = [0, 3]>(x)""",
        IMAGES,
        opset=11,
    ),
    row(
        "slices and pads",
        MATRIX,
        'y1 = Slice(x, starts, ends, axes, steps)  y2 = Pad<mode = "reflect">(x, pads)  y3 = Tile(x, repeats)',
        MATRICES,
        starts=ints([-1, 1]),
        ends=ints([-(1 << 63), (1 << 63) - 1]),
        axes=ints([0, 1]),
        steps=ints([-2, 1]),
        pads=ints([1, 0, 2, 1]),
        repeats=ints([2, 3]),
    ),
    row("gemm", MATRIX, "y = Gemm<transA = 1, alpha = 0.5, beta = 2.0>(x, x, c)", MATRICES, c=floats(1)),
    row(
        "attention with a cache",
        "float[n, q, 8] query, float[n, q, 4] key, bool[q, t] mask, float[n, 2, p, 2] past",
        """y1, y2, y3 = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>
            (query, key, key, mask, past, past)""",
        [[floats(2, 3, 8), floats(2, 3, 4), np.tile([True, False, True, True, True], (3, 1)), floats(2, 2, 2, 2)]],
        opset=23,
    ),
    row("log softmax", MATRIX, "y = LogSoftmax<axis = 0>(x)", MATRICES),
    row("function bodies", MATRIX, "y1 = HardSigmoid<alpha = 0.3>(x)  y2 = Softsign(x)", MATRICES, opset=11),
    row(
        "sequences",
        "float[n, 5] x",
        """parts = SplitToSequence<axis = 1>(x, two)  y1 = SequenceAt(parts, two)
        more = SequenceInsert(parts, x)  y2 = ConcatFromSequence<axis = 1>(more)""",
        MATRICES[:1],
        two=ints(2),
    ),
    row(
        "unique rows",
        "int64[n, 2] x",
        "y1, y2, y3, y4 = Unique<axis = 0, sorted = 0>(x)",
        [[ints([[3, 1], [0, 2], [3, 0], [0, 2], [3, 1]])], [ints([[1, 1]])]],
    ),
    row(
        "suppression",
        "float[1, n, 4] boxes, float[1, 2, n] scores",
        "y = NonMaxSuppression(boxes, scores, most, overlap, least)",
        [[floats(1, 40, 4), floats(1, 2, 40)]],
        most=ints([9]),
        overlap=np.array([0.1], np.float32),
        least=np.array([-0.5], np.float32),
    ),
    row(
        "quantisation",
        "float[n, 4] x",
        """y1, y2, y3 = DynamicQuantizeLinear(x)  y4 = MatMulInteger(y1, w, y3)
        q = QuantizeLinear(x, scales, zeros)  y5 = DequantizeLinear(q, scales, zeros)""",
        [[floats(5, 4)]],
        w=ints(floats(4, 3) * 20, np.int8),
        scales=np.array([0.1, 0.01, 0.005, 1], np.float32),
        zeros=ints([0, -3, 100, 7], np.int8),
    ),
    row(
        "resize of opset 10",
        IMAGE,
        'y1 = Resize(x, s)  y2 = Resize<mode = "linear">(x, s)',
        IMAGES,
        opset=10,
        s=np.float32([1, 1, 0.7, 1.5]),
    ),
    row(
        "opset 7",
        "float[n, 2, 3, 4] x",
        """y1 = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)  y2 = ImageScaler<scale = 0.5, bias = [1.0, 2.0]>(x)
        y3 = Affine<alpha = 2.0, beta = 1.0>(x)  y4 = ScaledTanh<alpha = 2.0, beta = 0.5>(x)
        y5 = ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)  y6 = ThresholdedRelu<alpha = 0.5>(x)
        y7 = MeanVarianceNormalization(x)  y8 = Crop<border = [1, 0, 1, 1]>(x)  y9 = Scale<scale = 3.0>(x)
        y10 = BatchNormalization<spatial = 0>(x, a, a, a, v)  y11 = DynamicSlice(x, from, to)""",
        [[floats(2, 2, 3, 4)]],
        opset=7,
        a=floats(2, 3, 4),
        v=floats(2, 3, 4) ** 2,
        **{"from": ints([0, 1]), "to": ints([1, 2])},
    ),
    row(
        "regions",
        f"{IMAGE}, float[k, 4] boxes, int64[k] images",
        """y1 = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5>(x, boxes, images)
        y2 = RoiAlign<mode = "max", sampling_ratio = 2, coordinate_transformation_mode = "output_half_pixel">
            (x, boxes, images)
        f = Cast<to = 1>(images)  u = Unsqueeze(f, one)  rois = Concat<axis = 1>(u, boxes)
        y3 = MaxRoiPool<pooled_shape = [2, 2], spatial_scale = 0.5>(x, rois)""",
        [
            [floats(2, 4, 6, 7), np.float32([[0, 0, 9, 7], [-5, 3, 19, 16], [2, 2, 2, 2.5]]), ints([1, 0, 1])],
            [floats(1, 4, 5, 4), floats(0, 4), ints([])],
        ],
        one=ints([1]),
    ),
    row(
        "deformable convolution",
        "float[n, 4, 5, 4] x, float[n, 16, 3, 2] offsets, float[n, 8, 3, 2] mask",
        """y = DeformConv<group = 2, offset_group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 0]>
            (x, w, offsets, b, mask)""",
        [[floats(2, 4, 5, 4), floats(2, 16, 3, 2) * 2, floats(2, 8, 3, 2)]],
        opset=19,
        w=floats(6, 2, 2, 2),
        b=floats(6),
    ),
    row("determinant", "float[n, m, m] x", "y = Det(x)", [[floats(3, 4, 4)], [np.ones((1, 2, 2), np.float32)]]),
    row(
        "spectrogram",
        "float[n, t] x",
        "y1 = STFT(x, hop, , frame)  y2 = MelWeightMatrix(hop, frame, rate, low, high)",
        [[floats(2, 40)]],
        hop=ints(5),
        frame=ints(16),
        rate=ints(16000),
        low=np.float32(50),
        high=np.float32(7000),
    ),
    recurrent("LSTM", 4, "clip = 2.0", "y1, y2, y3"),
    recurrent("GRU", 3, "linear_before_reset = 1", "y1, y2"),
]


@pytest.mark.parametrize(("model", "calls"), ROWS)
def test_operator(model, calls):
    if model.opset_import[0].version > onnx.defs.onnx_opset_version():
        pytest.skip("needs a newer onnx")
    assert_agrees(model, *calls)
