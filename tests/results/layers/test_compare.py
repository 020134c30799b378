import numpy as np
import pytest
import yaml

from results.layers.compare import compare_layers
from tests.support.layers import chain, layer, node, profile

NODES = chain("/a/Conv", "/a/Relu", "/b/Conv", "/b/Add", "/b/Relu", "/c/MatMul")


def engine(times, nodes=NODES, **columns):
    return profile([layer(name, ms) for name, ms in times.items()], nodes, **columns)


def summary(comparison):
    columns = ("name", "baseline_ms", "candidate_ms", "verdict")
    return [tuple(chunk[c] for c in columns) for chunk in comparison.rows()[:-1]]


def test_chunks_cover_the_same_nodes_however_they_were_fused():
    ours = engine({"/a/Conv + /a/Relu": 4, "/b/Conv": 2, "/b/Add + /b/Relu": 1, "/c/MatMul": 1})
    theirs = engine({"/a/Conv": 1, "/a/Relu": 1, "/b/Conv + /b/Add": 5, "/b/Relu": 1})
    assert summary(compare_layers(ours, theirs)) == [
        ("/a/Conv", 4, 2, "faster"),
        ("/b/Conv", 3, 6, "slower"),
        ("/c/MatMul", 1, None, "baseline only"),
    ]


def test_a_chunk_of_the_candidate_alone_keeps_its_place():
    ours = engine({"/a/Conv": 1, "/b/Conv": 1})
    theirs = engine({"/a/Conv": 1.01, "/a/Relu": 1, "/b/Conv": 1})
    verdicts = [chunk[-1] for chunk in summary(compare_layers(ours, theirs))]
    assert verdicts == ["same", "candidate only", "same"]


def test_a_recomputed_mask_does_not_join_every_attention_into_one_chunk():
    names = [f"/{n}/{operator}" for n in range(3) for operator in ("Softmax", "MatMul")]
    nodes = chain("/Where", *names)
    ours = engine({f"{name} + /Where" if "Soft" in name else name: 1 for name in names}, nodes)
    assert [chunk[1:3] for chunk in summary(compare_layers(ours, ours))] == [(1, 1)] * 6


def test_times_that_overlap_are_unclear():
    ours = profile([layer("/a/Conv", 2, samples_ms=[1, 1, 2, 3, 3])], NODES, precision="fp16")
    theirs = profile([layer("/a/Conv", 2.5, samples_ms=[2, 2, 2.5, 3, 3])], NODES, precision="int8")
    comparison = compare_layers(ours, theirs)
    assert comparison.chunks[0].verdict == "unclear" and not comparison.keep_unquantized


@pytest.mark.parametrize(
    ("columns", "ms", "verdict"),
    [
        ({"engine_hash": "same"}, 0.040, "unclear"),
        ({}, 0.044, "slower"),
        ({"kind": "cpu", "backend": "onnxruntime"}, 0.044, "unclear"),
        ({"kind": "cpu", "backend": "onnxruntime"}, 0.060, "slower"),
    ],
)
def test_a_chunk_is_slower_only_beyond_what_another_process_could_give(columns, ms, verdict):
    pair = (engine({"/a/Conv": time}, **columns) for time in (0.038, ms))
    assert compare_layers(*pair).chunks[0].verdict == verdict


@pytest.mark.parametrize(("ms", "verdict"), [(0.00512, "unclear"), (0.006144, "slower")])
def test_one_tick_of_the_timer_is_no_change(ms, verdict):
    pair = (engine({"/a/Conv": time}) for time in (0.004096, ms))
    assert compare_layers(*pair).chunks[0].verdict == verdict


def test_int8_is_not_blamed_for_another_program_on_the_device():
    half = engine({"/a/Conv": 1, "/b/Conv": 2}, precision="fp16")
    eight = engine({"/a/Conv": 2, "/b/Conv": 1}, precision="int8", conditions="shared")
    comparison = compare_layers(half, eight)
    assert [chunk.verdict for chunk in comparison.chunks] == ["unclear", "faster"]
    assert not comparison.keep_unquantized


def test_equal_engines_have_a_chunk_called_different_1_time_in_20_at_most():
    random, names = np.random.default_rng(0), [f"/{n}/Conv" for n in range(20)]

    def built():
        # Layers vary by four times what two builds of ResNet-50 showed on an H100.
        times = np.exp(random.normal(0, 0.0092) + random.normal(0, 0.02, len(names)))
        return engine(dict(zip(names, times, strict=True)), chain(*names))

    found = ({c.verdict for c in compare_layers(built(), built()).chunks} for _ in range(100))
    assert sum(bool(verdicts & {"faster", "slower"}) for verdicts in found) <= 5


def test_int8_is_not_blamed_for_another_file_of_the_same_name():
    half = engine({"/a/Conv": 1}, precision="fp16", model_hash="a")
    comparison = compare_layers(half, engine({"/a/Conv": 2}, precision="int8", model_hash="b"))
    assert not comparison.slowed and "so does the model's file" in comparison.notes[0]


def test_advice_names_the_weighted_nodes_that_int8_slows_whichever_is_the_baseline():
    nodes = [*NODES, node("/s/MatMul", "MatMul", "/c/MatMul_output_0", "x")]
    half = engine({"/a/Conv + /a/Relu": 2, "/b/Conv": 2, "/s/MatMul": 1}, nodes, precision="fp16")
    times = {"x_int8_0_Q": 2, "/a/Conv + /a/Relu": 1, "/b/Conv": 1, "/s/MatMul": 2}
    eight = engine(times, nodes, precision="int8")
    for comparison in (compare_layers(half, eight), compare_layers(eight, half)):
        assert [slowed.chunk.name for slowed in comparison.slowed] == ["/a/Conv", "/s/MatMul"]
        text = "\n".join(["models:", "  - path: m.onnx", *comparison.campaign_lines()])
        assert yaml.safe_load(text)["models"][0]["keep_unquantized"] == ["/a/Conv"]
    assert compare_layers(half, eight).rows()[0]["candidate_reformat_ms"] == 2


def test_int8_is_not_blamed_for_a_slower_device():
    half = engine({"/a/Conv": 1}, precision="fp16")
    comparison = compare_layers(half, engine({"/a/Conv": 2}, precision="int8", device="b/gpu0"))
    assert not comparison.slowed and "so does device" in comparison.notes[0]


def numbered(first, sizes):
    return profile([layer(f"Conv_{first + i}", size=size) for i, size in enumerate(sizes)])


def test_renumbered_exports_are_paired_by_order_and_size():
    comparison = compare_layers(numbered(0, [8, 4, 2]), numbered(1, [8, 5, 4, 2]))
    pairs = [(chunk["baseline_nodes"], chunk["candidate_nodes"]) for chunk in comparison.rows()]
    assert pairs[:-1] == [
        ("Conv_0", "Conv_1"),
        (None, "Conv_2"),
        ("Conv_1", "Conv_3"),
        ("Conv_2", "Conv_4"),
    ]


def test_without_sizes_only_a_perfect_order_is_trusted():
    assert not compare_layers(numbered(0, [None] * 3), numbered(9, [None] * 3)).unpaired
    assert len(compare_layers(numbered(0, [None] * 3), numbered(9, [None] * 4)).unpaired) == 7
