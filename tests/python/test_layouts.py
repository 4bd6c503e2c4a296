"""Each layout against its library: on the host, and in the simulated GPU's kernel."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import quantised as q
from support.recipes import DTYPES, assert_same, read, recipes, widened

from tensorweir import _core
from tensorweir._dtypes import name_of
from tensorweir._runtime import widen


def weight(rows=160, columns=768):
    torch.manual_seed(0)
    return torch.randn(rows, columns) * torch.logspace(-3, 0, rows)[:, None]


def with_every_code(name):
    layer = q.LAYOUTS[name](weight())
    layer.codes.view(torch.uint8).view(-1)[:512] = torch.arange(512) % 256
    if "nvfp4" in name:
        layer.tensors["weight_scale"].view(torch.uint8).view(-1)[256:512] = torch.arange(256)
    return layer


@pytest.mark.parametrize("name", q.LAYOUTS)
def test_layout_equals_its_library(name, tmp_path):
    layer = with_every_code(name)
    found = recipes(q.write_layers(tmp_path, layer.named("a.b"), layer.config))
    assert list(found) == ["a.b.weight"]
    for dtype in DTYPES:
        recipe = found["a.b.weight"].cast(name_of(dtype))
        got, expected = read(recipe), layer.dequantise(dtype)
        if "convrot" in name:
            # The library rounds each product of its matrix multiplication; we round once.
            slack = 1e-6 * expected.float().abs().amax(1, keepdim=True)
            error = (got.float() - expected.float()).abs()
            spacing = torch.finfo(dtype).eps * expected.abs().clamp(torch.finfo(dtype).tiny)
            assert (error <= slack + spacing).all()
        else:
            assert_same(got, expected)
        assert_same(widened(recipe), got)


@pytest.mark.parametrize("kind", q.GGUF_TYPES)
def test_gguf_type_equals_gguf(kind, tmp_path):
    blocks = q.gguf_blocks(kind, weight())
    blocks[:80] = np.random.default_rng(1).integers(256, size=blocks[:80].shape)
    (recipe,) = recipes(q.write_gguf(tmp_path / "a.gguf", {"w": (kind, blocks)})).values()
    assert recipe.stored_bytes == blocks.nbytes
    for dtype in DTYPES:
        expected = q.gguf_values(kind, blocks).to(dtype)
        assert_same(read(recipe.cast(name_of(dtype))), expected)
        assert_same(widened(recipe.cast(name_of(dtype))), expected)


def test_every_mxfp4_exponent(tmp_path):
    layer = q.LAYOUTS["compressed mxfp4"](weight())
    layer.tensors["weight_scale"].view(-1)[:255] = torch.arange(255)
    (recipe,) = recipes(q.write_layers(tmp_path, layer.named("a"), layer.config)).values()
    assert_same(read(recipe), layer.dequantise(torch.float32))
    assert_same(widened(recipe), layer.dequantise(torch.float32))


@pytest.mark.parametrize("group", [4, 16, 64, 1024, 4096])
def test_convrot_groups(group, tmp_path):
    layer = q.comfy_convrot(weight(3, 8192), group)
    (recipe,) = recipes(q.write_layers(tmp_path, layer.named("a"))).values()
    torch.testing.assert_close(read(recipe), layer.dequantise(torch.float32), atol=1e-5, rtol=0)
    assert_same(widened(recipe), read(recipe))


def test_stacked_experts_with_partial_blocks(tmp_path):
    experts = [q.LAYOUTS["modelopt fp8 block"](weight(192, 300) * n) for n in (1, 2, 3)]
    tensors = {
        "up": torch.stack([each.codes[:192, :300] for each in experts]),
        "up_scale_inv": torch.stack([each.tensors["weight_scale"] for each in experts]),
    }
    (recipe,) = recipes(q.write_layers(tmp_path, tensors)).values()
    expected = torch.stack([each.dequantise(torch.float32) for each in experts])
    assert_same(read(recipe), expected)
    assert_same(widened(recipe), expected)


def test_convolution_with_a_scale_for_each_channel(tmp_path):
    codes, scales = weight(6, 45).view(6, 5, 3, 3).to(q.E5M2), torch.rand(6, 1, 1, 1)
    (recipe,) = recipes(
        q.write_layers(tmp_path, {"weight": codes, "weight_scale": scales})
    ).values()
    assert_same(read(recipe), codes.float() * scales)
    assert_same(widened(recipe), codes.float() * scales)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Weights of one shape in many layouts, each with its values in bf16."""
    folder = tmp_path_factory.mktemp("mixed")
    names = ["comfy nvfp4", "comfy convrot", "comfy e4m3", "compressed fp8 block"]
    names += ["compressed int8 zero points", "compressed mxfp4", "torch e4m3 unscaled"]
    found = []
    for name in names:
        layer = q.LAYOUTS[name](weight())
        found += recipes(q.write_layers(folder / name, layer.named("a"), layer.config)).values()
    blocks = {"w": ("Q5_1", q.gguf_blocks("Q5_1", weight()))}
    found += recipes(q.write_gguf(folder / "a.gguf", blocks)).values()
    return [(each.cast("BF16"), read(each.cast("BF16"))) for each in found]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_slices_transposes_joins_and_casts_compose(mixed, data):
    start = data.draw(st.integers(0, 100))
    stop = data.draw(st.integers(700, 768))
    turn = data.draw(st.booleans())
    parts, expected = [], []
    for recipe, values in data.draw(st.lists(st.sampled_from(mixed), min_size=1, max_size=3)):
        view = values[data.draw(st.integers(0, 140)) :, start:stop]
        view = view.T if turn else view
        parts.append(recipe.view(view.shape, view.stride(), view.storage_offset()))
        expected.append(view)
    dtype = data.draw(st.sampled_from(DTYPES))
    joined = _core.Recipe.join(parts, int(turn)).cast(name_of(dtype))
    assert_same(read(joined), torch.cat(expected, int(turn)).to(dtype))
    assert_same(widened(joined), read(joined))


def test_only_smaller_forms_are_packed(tmp_path):
    tensors = {"half": weight().half(), "double": weight().double()}
    found = recipes(q.write_layers(tmp_path, tensors))
    assert widen.pack(found["half"]) is None
    assert_same(widened(found["half"].cast("F32")), tensors["half"].float())
    for dtype in DTYPES:
        assert_same(read(found["double"].cast(name_of(dtype))), tensors["double"].to(dtype))
