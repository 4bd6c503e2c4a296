"""The GPU's kernel against the host, on any bytes. It needs no library, so any GPU host runs it."""

import ctypes
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from support import quantised as q
from support.limits import MIB, run_capped
from support.messages import warnings_logged
from support.recipes import DTYPES, assert_same, read, recipes
from support.simulated import library_path

import tensorweir
from tensorweir import _core
from tensorweir._dtypes import name_of
from tensorweir._options import Options
from tensorweir._runtime import cuda, widen

ROWS, COLUMNS = 136, 1024
U8, I8 = torch.uint8, torch.int8
PLAIN = ["F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"]
OLDEST, NEWEST = 50, 121  # as docs/formats.md claims


class _Gpu(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            *("architecture", "driver_version", "nvrtc_major", "flushes_subnormals"),
            *("spoils_copies", "is_full", "compilations", "launches"),
        )
    ]


@pytest.fixture
def sim(simulated):
    """The simulated GPU's properties and counts."""
    state = _Gpu.in_dll(ctypes.CDLL(library_path()), "sim_the_gpu")
    state.compilations = state.launches = 0
    yield state
    ctypes.memset(ctypes.byref(state), 0, ctypes.sizeof(state))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def noise(dtype, rows=ROWS, columns=COLUMNS):
    return torch.randint(256, (rows, columns), dtype=U8).view(dtype)


def scaled(dtype, *grid, **more):
    return {"weight": noise(dtype), "weight_scale": torch.rand(grid) / 9, **more}


def fp4(key, rows, group, **more):
    return {
        key: noise(U8, columns=COLUMNS // 2),
        "weight_scale": noise(U8, rows, COLUMNS // group),
        **more,
    }


LAYERS = {
    "comfy": lambda: [
        scaled(q.E4M3),
        scaled(q.E5M2, ROWS, 1),
        scaled(I8, ROWS, 1, comfy_quant=q.marker(format="int8_tensorwise", convrot=True)),
        fp4("weight", 256, 16, weight_scale_2=torch.rand(())),
    ],
    "modelopt": lambda: [
        scaled(q.E4M3, 2, 8),
        fp4("weight", ROWS, 16, weight_scale_2=torch.rand(())),
    ],
    "compressed-tensors": lambda: [
        scaled(I8, ROWS, 16, weight_zero_point=noise(I8, ROWS, 16)),
        fp4("weight_packed", ROWS, 16, weight_global_scale=1000 * torch.rand(1)),
        fp4("weight_packed", ROWS, 32),
    ],
    "transformers:128x100": lambda: [scaled(q.E4M3, 2, 11), {"weight": noise(q.E4M3)}],
}


def layers(folder, layout, each):
    tensors = {f"{i}.{key}": value for i, layer in enumerate(each) for key, value in layer.items()}
    found = recipes(q.write_layers(folder, tensors), layout)
    assert len(found) == len(each)
    return list(found.values())


def stored_as(folder, kinds):
    file = folder / "noise"
    file.write_bytes(noise(U8, 8 * ROWS).numpy().tobytes())
    entries = [(file, kind, kind, (ROWS, COLUMNS), 0) for kind in kinds]
    found = _core.Checkpoint.describe(file, entries).recipes(layout="none")
    return [found[kind] for kind in kinds]


def prepare(recipe):
    return widen.prepare(recipe, cuda.Cuda(torch.device("cuda")), Options.take({"device": "cpu"}))


def on_gpu(recipe, skew=0):
    """The packed bytes, starting `skew` past an aligned place, and their form."""
    form, raw = prepare(recipe), read(recipe.pack())
    return torch.cat([raw[:skew], raw]).to(form.gpu.device)[skew:], form


def check(recipe, skew=0):
    assert_same(widen.widen(*on_gpu(recipe, skew)).cpu(), read(recipe))


def check_views(recipe):
    for skew, dtype in enumerate(DTYPES):
        cast = recipe.cast(name_of(dtype))
        check(cast, skew)
        check(cast.view((896, 6), (1, COLUMNS), 129 * COLUMNS + 8), 8 - skew)  # runs, transposed
        check(cast.view((900, 6), (1, COLUMNS), 129 * COLUMNS + 7))  # single elements
    rotary = (2, 4, 2, COLUMNS), (8 * COLUMNS, COLUMNS, 4 * COLUMNS, 1)
    check(recipe.cast("F16").cast("F32").view(*rotary, 0))


@pytest.mark.parametrize("layout", LAYERS)
def test_scaled_layouts(layout, gpu, tmp_path):
    for recipe in layers(tmp_path, layout, LAYERS[layout]()):
        check_views(recipe)


def test_block_types_and_casts(gpu, tmp_path):
    for recipe in stored_as(tmp_path, [*q.GGUF_TYPES, *PLAIN]):
        check_views(recipe)


def experts(folder, count):
    each = [{"weight": noise(q.E4M3, 2), "weight_scale": torch.rand(2, 1)} for _ in range(count)]
    return [one.cast("BF16") for one in layers(folder, "comfy", each)]


def test_a_weight_takes_one_launch_and_no_other_memory(simulated, sim, tmp_path):
    mixed = [each.cast("BF16") for each in stored_as(tmp_path, ["Q4_K", "Q6_K", "F8_E4M3"])]
    fp4s = [
        {
            "weight": noise(U8, 1, 64),
            "weight_scale": noise(q.E4M3, 1, 8),
            "weight_scale_2": torch.rand(()),
        }
        for _ in range(512)
    ]
    for recipe, launches in [
        (mixed[0], 1),
        (_core.Recipe.join(mixed, 0), 1),
        (_core.Recipe.join(mixed, 1), 1),
        (_core.Recipe.join(experts(tmp_path / "fp8", 300), 0), 1),
        (_core.Recipe.join(layers(tmp_path / "fp4", "modelopt", fp4s), 0), 1),
        (_core.Recipe.join(layers(tmp_path / "more", "modelopt", fp4s) * 2, 1), 2),
        (_core.Recipe.join(mixed * 2, 0), 2),
    ]:
        raw, form = on_gpu(recipe)
        simulated.reset_peak()
        simulated.waits.clear()
        before, sim.launches = simulated.used(), 0
        values = widen.widen(raw, form)
        assert (sim.launches, simulated.peak - before) == (launches, recipe.bytes)
        assert not simulated.waits
        assert_same(values.cpu(), read(recipe))
        del values


def test_threads_share_a_kernel_on_their_own_streams(gpu, tmp_path):
    (recipe,) = stored_as(tmp_path, ["Q5_K"])

    def use(_):
        raw, form = on_gpu(recipe)
        with gpu.side_stream():
            return widen.widen(raw, form).cpu()

    with ThreadPoolExecutor(4) as pool:
        for values in pool.map(use, range(8)):
            assert_same(values, read(recipe))


def test_a_graph_replays_the_kernel(real, tmp_path):
    (recipe,) = stored_as(tmp_path, ["Q4_K"])
    raw, form = on_gpu(recipe)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values = widen.widen(raw, form)
    values.zero_()
    graph.replay()
    assert_same(values.cpu(), read(recipe))


def run_quantised_model(gpu, folder):
    """Checks its output, and returns the bytes that crossed the bus for each of a weight."""
    codes, scales = torch.randint(-128, 128, (2, 1024, 1024), dtype=I8), torch.rand(2, 1024, 1)
    parts = {"weight": codes, "weight_scale": scales}
    state = {f"{i}.{name}": each[i].clone() for name, each in parts.items() for i in range(2)}
    save_file(state, folder / "a.safetensors")
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, False) for _ in range(2)))
    tensorweir.attach(model, folder / "a.safetensors", device="cuda")
    x = expected = torch.randn(1, 1024)
    for weight in codes * scales:
        expected = torch.nn.functional.linear(expected, weight)
    with torch.no_grad():
        assert torch.equal(model(x.to(gpu.device)).cpu(), expected)
    return round(tensorweir.stats(model).bytes_copied / codes.numel())


def test_a_model_compiles_its_kernel_once(simulated, sim, tmp_path):
    with warnings_logged() as warned:
        assert run_quantised_model(simulated, tmp_path) == 1
    assert (sim.compilations, sim.launches, warned) == (1, 2, [])


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"flushes_subnormals": 1}, "kernel from I8 to F32 gave -?0 for a sample"),
        ({"is_full": 1}, "no room for a test"),
        ({"nvrtc_major": 13}, "no NVRTC for CUDA 12 and sm_86"),
        ({"architecture": 61}, "no NVRTC for CUDA 12 and sm_61"),
        ({}, "absent.so is no NVRTC"),
    ],
)
def test_the_host_widens_when_the_gpu_cannot(
    fault, complaint, simulated, sim, tmp_path, monkeypatch
):
    for name, value in fault.items():
        setattr(sim, name, value)
    with monkeypatch.context() as patch, warnings_logged(complaint) as warned:
        if not fault:
            patch.setenv("TENSORWEIR_NVRTC", str(tmp_path / "absent.so"))
        assert run_quantised_model(simulated, tmp_path) == 4
    assert (len(warned), sim.launches) == (1, 0)


def test_kernels_are_cached_on_disk(simulated, sim, tmp_path):
    (recipe,), cache = stored_as(tmp_path, ["Q4_K"]), tmp_path / "new" / "kernels"

    def compilations(folder=cache):
        before = sim.compilations
        _core.Widener(_core.Kernels(0, "", folder), recipe)
        return sim.compilations - before

    assert [compilations(), compilations()] == [1, 0]
    (file,) = cache.iterdir()
    for damaged in (file.read_bytes()[:-1], file.read_bytes().replace(b"86", b"80"), b""):
        file.write_bytes(damaged)
        assert [compilations(), compilations()] == [1, 0]
    sim.architecture = 89
    assert [compilations(), compilations()] == [1, 0]
    assert [compilations(file / "unwritable"), compilations(None)] == [1, 1]


@pytest.mark.device
def test_nothing_is_compiled_without_the_memory_for_it(tmp_path):
    script = """import importlib.util, sys
sys.modules["tensorweir"] = importlib.util.module_from_spec(importlib.util.find_spec("tensorweir"))
from tensorweir import _core  # and so without PyTorch
(weight,) = _core.Checkpoint.open(sys.argv[1]).recipes().values()
_core.Widener(_core.Kernels(0, sys.argv[2], None), weight.cast("F32"))"""
    folder = q.write_layers(tmp_path, {"a": torch.ones(8).half()})
    command = [sys.executable, "-c", script, folder, widen._nvrtc_folders()]
    env = {**os.environ, "TENSORWEIR_CUDA_DRIVER": str(library_path())}
    result = run_capped(64 * MIB, command, env=env, timeout=60)
    assert "BudgetError: compiling a kernel needs 128 MiB of host memory" in result.stderr


@pytest.fixture
def compile_for(simulated, sim, tmp_path, monkeypatch):
    """Kernels from the real NVRTC. The simulated driver checks each image's target and name."""

    def kernels(architecture):
        sim.architecture = architecture
        with monkeypatch.context() as patch:
            patch.delenv("TENSORWEIR_NVRTC")
            return _core.Kernels(0, widen._nvrtc_folders(), tmp_path / "cache")

    return kernels


def every_kind(folder):
    coded = layers(folder, "comfy", LAYERS["comfy"]()[2:])
    return [each.cast("F32") for each in (*stored_as(folder, [*q.GGUF_TYPES, *PLAIN]), *coded)]


@pytest.mark.parametrize("architecture", [OLDEST, NEWEST])
def test_nvrtc_compiles_every_kernel(architecture, compile_for, tmp_path):
    kernels, each = compile_for(architecture), every_kind(tmp_path)
    for recipe in (*each, _core.Recipe.join(each, 0)):
        _core.Widener(kernels, recipe)
    images = [file.read_bytes() for file in (tmp_path / "cache").iterdir()]
    assert [image[:4] for image in images] == [b"\x7fELF"] * (len(each) + 1)


def test_the_compiled_code_rounds_as_the_host_and_stores_wide(compile_for, tmp_path):
    """A GPU that NVRTC does not know gets PTX, which can be read."""
    _core.Widener(compile_for(99), _core.Recipe.join(every_kind(tmp_path), 0))
    (file,) = (tmp_path / "cache").iterdir()
    code = file.read_bytes()[:-8].decode()
    assert ".target sm_90" in code and "st.global.v4" in code
    # Only an operation with a stated rounding is never fused later.
    loose = r"fma\.|\.ftz|\.approx|div\.full|\b(?:add|sub|mul)\.f32|\.local|\.shared"
    assert not re.findall(loose, code)
