import copy
import ctypes
import gc
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.limits import GIB, MIB, run_capped
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import tensorweir


def spill_mappings(folder=None, pid="self"):
    folder = str(folder or os.environ["TENSORWEIR_SPILL_DIR"])
    lines = [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if folder in line]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


def in_file(tensor):
    return any(tensor.data_ptr() in mapping for mapping in spill_mappings())


def raw(tensor):
    return bytes(tensor.untyped_storage())


def geometry(tensor):
    return (
        type(tensor),
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.requires_grad,
        tensor.data_ptr() % 64,
    )


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def script(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.qkv = nn.Linear(16, 48)
        self.norm = nn.BatchNorm1d(16)
        self.rnn = nn.GRU(16, 16)
        self.head = nn.Linear(16, 50, bias=False)
        self.head.weight = self.embed.weight
        self.key = nn.Parameter(self.qkv.weight.detach()[16:32].t(), requires_grad=False)
        self.value = self.qkv.weight.detach()[32:]
        self.register_buffer("empty", torch.empty(0, 3))

    def forward(self, tokens):
        hidden = self.norm(self.embed(tokens))
        hidden = self.qkv(hidden)[:, :16] + hidden @ self.key + hidden @ self.value
        return self.head(self.rnn(hidden)[0])


def test_weights_move_and_stay_the_same_objects_with_the_same_bits():
    model, tokens = Tangled().eval(), torch.arange(7)
    model.qkv.weight.loader = "an engine's attribute"
    expected = model(tokens)
    tensors = model.state_dict(keep_vars=True)
    before = {name: (raw(each), geometry(each)) for name, each in tensors.items()}

    assert tensorweir.offload(model) is model

    for name, tensor in model.state_dict(keep_vars=True).items():
        assert tensor is tensors[name]
        assert (raw(tensor), geometry(tensor)) == before[name]
        assert in_file(tensor) or name == "empty"
    assert model.qkv.weight.loader == "an engine's attribute"
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert torch.equal(model(tokens), expected)


def test_an_edit_reaches_every_alias_and_survives_eviction():
    model = tensorweir.offload(Tangled())
    with torch.no_grad():
        model.qkv.weight.fill_(3)
    address = model.key.data_ptr()

    tensorweir.offload(model)
    for mapping in spill_mappings():
        libc, size, madv_pageout = ctypes.CDLL(None), ctypes.c_size_t, 21
        assert libc.madvise(size(mapping.start), size(len(mapping)), madv_pageout) == 0

    assert model.key.data_ptr() == address
    assert (model.key == 3).all() and (model.value == 3).all()


def test_training_goes_on_with_an_optimiser_made_before():
    def train(prepare):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        optimiser = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.ones(8)).backward()
            prepare(model)
            optimiser.step()
        return [raw(each) for each in model.parameters()]

    assert train(tensorweir.offload) == train(lambda model: None)


DTYPES = [torch.uint8, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int64]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_views_of_overlapping_storages_keep_their_distances(data):
    array = numpy.random.default_rng(0).integers(0, 256, 4096, dtype=numpy.uint8)
    views = {}
    for index in range(data.draw(st.integers(1, 5))):
        start = 8 * data.draw(st.integers(0, 250))
        flat = torch.from_numpy(array[start : start + 2048]).view(
            data.draw(st.sampled_from(DTYPES))
        )
        shape = data.draw(st.lists(st.integers(1, 4), max_size=3))
        strides = [data.draw(st.integers(0, 20)) for _ in shape]
        views[f"v{index}"] = flat.as_strided(shape, strides, data.draw(st.integers(0, 50)))
    first = views["v0"].data_ptr()
    before = [(raw(each), geometry(each), each.data_ptr() - first) for each in views.values()]

    tensorweir.offload(holding(**views))

    first = views["v0"].data_ptr()
    assert [(raw(v), geometry(v), v.data_ptr() - first) for v in views.values()] == before
    assert all(map(in_file, views.values()))


def test_bytes_after_a_run_of_zeros_are_kept():
    values = torch.zeros(40 * MIB // 4)
    values[[5000, -1]] = torch.tensor([-0.0, 1.0])
    expected = values.clone()
    stats = tensorweir.stats(tensorweir.offload(holding(values=values)))
    assert torch.equal(values.view(torch.int32), expected.view(torch.int32))
    assert (stats.backed, stats.bytes_written) == (40 * MIB, 24 * MIB)


def test_unusual_tensors_keep_their_values():
    with torch.inference_mode():
        inferred = torch.randn(4)
    pair = TwoTensor(torch.randn(4), torch.randn(4))
    plain = {"inferred": inferred, "conj": torch.randn(4, dtype=torch.complex64).conj()}
    plain["negated"] = plain["conj"].imag
    model = holding(**plain, pair=pair, sparse=torch.eye(3).to_sparse())
    model.lazy = nn.LazyLinear(3)
    moved = [*plain.values(), pair.a, pair.b]
    expected = [each.tolist() for each in moved]

    tensorweir.offload(model)

    assert [each.tolist() for each in moved] == expected
    assert all(map(in_file, moved))
    assert torch.equal(model.sparse.to_dense(), torch.eye(3))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_context_does_not_leak_into_the_weights(context):
    model = nn.Linear(4, 4)
    expected = model(torch.ones(4))
    with context():
        tensorweir.offload(model)
    assert in_file(model.weight) and not model.weight.is_inference()
    model(torch.ones(4)).sum().backward()
    assert torch.equal(model(torch.ones(4)), expected)


def test_meta_weights_get_storage_that_a_loader_fills():
    reference = Tangled().eval()
    with torch.device("meta"):
        model = Tangled().eval()
        model.register_buffer("table", torch.ones(3), persistent=False)
    weight = model.qkv.weight
    weight.loader = "an engine's attribute"

    tensorweir.offload(model)

    assert model.qkv.weight is weight and type(weight) is nn.Parameter and weight.requires_grad
    assert weight.loader == "an engine's attribute" and in_file(weight) and not weight.any()
    assert model.table.is_meta and model.empty.is_cpu
    assert tensorweir.stats(model).bytes_written == 0
    model.load_state_dict(reference.state_dict())
    assert torch.equal(model(torch.arange(7)), reference(torch.arange(7)))


def test_a_pipeline_moves_as_one_and_stats_count_each_byte_once():
    first, second = nn.Linear(32, 32, bias=False), nn.Linear(32, 32)
    second.weight = first.weight
    pipeline = SimpleNamespace(components={"a": first, "b": second, "tokenizer": None})
    assert tensorweir.stats(pipeline).backed == 0

    assert tensorweir.offload(tensorweir.offload(pipeline)) is pipeline

    stats = tensorweir.stats(pipeline)
    assert stats.backed == stats.bytes_written == 4 * (32 * 32 + 32)
    assert tensorweir.stats(first).backed == 4 * 32 * 32


def test_copies_and_saved_files_are_independent(tmp_path):
    model = tensorweir.offload(Tangled())
    torch.save(model.state_dict(), tmp_path / "saved.pt")
    twin, expected = copy.deepcopy(model), model.qkv.weight.clone()
    model.qkv.weight.data.zero_()
    assert torch.equal(twin.qkv.weight, expected) and tensorweir.stats(twin).backed == 0
    assert torch.equal(torch.load(tmp_path / "saved.pt")["qkv.weight"], expected)


def test_a_file_lives_as_long_as_its_last_tensor(tmp_path):
    model = holding(a=torch.ones(4 * MIB), b=torch.ones(4 * MIB))
    kept = tensorweir.offload(model, spill_dir=tmp_path).a[:2]
    # A file has a second mapping, for the child of a fork.
    assert len(spill_mappings(tmp_path)) == 4 and not os.listdir(tmp_path)
    del model
    gc.collect()
    assert len(spill_mappings(tmp_path)) == 2 and kept.tolist() == [1, 1]
    del kept
    assert not spill_mappings(tmp_path)


def assert_refused(model, words, **options):
    before = [(each.data_ptr(), each.device) for each in model.buffers()]
    mapped = spill_mappings(options["spill_dir"])  # /dev/shm also holds others' semaphores
    with pytest.raises(tensorweir.BudgetError) as caught:
        tensorweir.offload(model, **options)
    assert all(str(word) in str(caught.value) for word in words), caught.value
    assert [(each.data_ptr(), each.device) for each in model.buffers()] == before
    assert spill_mappings(options["spill_dir"]) == mapped


def test_a_reservation_that_the_kernel_refuses_leaves_the_model_as_it_was(tmp_path):
    model = holding(small=torch.ones(16), fits=torch.ones(4 * MIB), large=torch.ones(8 * MIB))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20 * MIB, limits[1]))
    try:
        assert_refused(model, [tmp_path, f"{48 * MIB + 64} bytes"], spill_dir=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_model_larger_than_the_disk_is_refused(tmp_path):
    size = shutil.disk_usage(tmp_path).total
    model = holding(small=torch.ones(16), large=torch.empty(size, dtype=torch.uint8, device="meta"))
    assert_refused(model, [tmp_path, "No space left", f"{size + 64} bytes"], spill_dir=tmp_path)


def test_a_folder_in_ram_and_a_ban_on_writing_are_refused():
    assert_refused(holding(a=torch.ones(4)), ["/dev/shm", "backed by RAM"], spill_dir="/dev/shm")
    assert_refused(holding(a=torch.ones(4)), ["spill_dir forbids"], spill_dir=False)


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="dict holds no module"):
        tensorweir.offload({"weight": torch.ones(1)})
    with pytest.raises(TypeError, match="spilldir"):
        tensorweir.offload(nn.Linear(1, 1), spilldir="x")


def test_nothing_is_left_after_kill_9(tmp_path):
    source = """
        import sys, torch, tensorweir
        model = tensorweir.offload(torch.nn.Linear(64, 64), spill_dir=sys.argv[1])
        print(flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(script(source, tmp_path), **pipes) as process:
        process.stdout.readline()
        assert spill_mappings(tmp_path, process.pid)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not os.listdir(tmp_path)


MEASURE = """
import json, re, sys, torch, tensorweir

def anonymous():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
"""


def test_a_2_gib_module_gives_up_its_memory_with_no_room_for_a_copy():
    source = """
        # glibc keeps freed blocks of these sizes, once one of 32 MiB has been freed.
        torch.empty(31 << 20, dtype=torch.uint8)
        widths = [4096] * 17 + [1024] * 253
        layers = [torch.nn.Linear(a, b, device="meta") for a, b in zip(widths, widths[1:])]
        model = torch.nn.Sequential(*layers).to_empty(device="cpu").requires_grad_(False)
        noise = torch.randn(4096, 4096)
        for layer in model:
            rows, columns = layer.weight.shape
            torch.mul(noise[:rows, :columns], columns**-0.5 * 0.9, out=layer.weight)
            layer.bias.normal_()
        del noise
        x = torch.randn(2, 4096)
        expected, before = model(x), anonymous()
        tensorweir.offload(model)
        freed = before - anonymous()
        same = torch.equal(model(x), expected) and bool(expected.isfinite().all())
        print(json.dumps([before, freed, same, tensorweir.stats(model).backed]))
    """
    result = run_capped(2 * GIB + 512 * MIB, script(MEASURE + textwrap.dedent(source)))
    assert result.returncode == 0, result.stderr
    before, freed, same, weights = json.loads(result.stdout)
    assert same and weights >= 2 * GIB
    assert freed >= 0.9 * weights
    assert result.peak_unreclaimable <= before + 72 * MIB  # the noise, while the model is built


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_loader_fills_empty_weights_of_twice_the_limit_slice_by_slice(device):
    source = """
        empty = [torch.empty(8192, 4096, device=sys.argv[1]) for _ in range(6)]
        model = tensorweir.offload(torch.nn.ParameterList(empty))
        del empty
        for number, weight in enumerate(model):
            for index, part in enumerate(weight.data.split(512)):
                part.copy_(torch.full((512, 4096), 16.0 * number + index))
        parts = [part for weight in model for part in weight.data.split(512)]
        assert all((part == index).all() for index, part in enumerate(parts))
        assert tensorweir.stats(model).bytes_written == 0
    """
    result = run_capped(384 * MIB, script(MEASURE + textwrap.dedent(source), device))
    assert (result.returncode, result.oom_kills) == (0, 0), result.stderr
