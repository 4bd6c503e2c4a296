"""Programs that build a model and fill it themselves give the same bits under tensorweir.auto."""

import collections
import contextlib
import copy
import io
import os
import pickle
import shutil

import accelerate
import fsspec
import pytest
import safetensors
import safetensors.torch as st
import torch
from support.architectures import ARCHITECTURES
from support.auto import patched
from support.models import is_streamed, same_bits, seeded
from support.simulated import DEVICE, SimulatedGpu
from torch import nn

from tensorweir._weights import deferred
from tensorweir.auto import _scale

WIDTH = 520  # a weight is just too large to stay in RAM when it is edited
IDS = torch.tensor([[3, 1, 4, 1, 5]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(600, WIDTH, padding_idx=1)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.blocks.append(copy.deepcopy(self.blocks[0]))
        self.head = nn.Linear(WIDTH, 600, bias=False)
        self.head.weight = self.table.weight
        nn.init.trunc_normal_(self.blocks[1].weight, std=0.02, a=-0.03, b=0.03)
        self.blocks[2].weight.data.normal_().mul_(0.02).clamp_(min=-0.01)
        self.mix = nn.Parameter((0.1 * torch.randn(WIDTH, WIDTH) - 0.01) / 3)

    def forward(self, ids):
        x = self.table(ids) @ self.mix
        for block in self.blocks:
            x = torch.tanh(block(x))
        return self.head(x)


def on_meta():
    with torch.device("meta"):
        return Net()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("net")
    model = seeded(Net, 7)
    state = model.state_dict()
    torch.save(state, folder / "net.pth")
    torch.save(
        {"step": 3, "model": {f"module.{k}": v for k, v in state.items()}}, folder / "run.pt"
    )
    st.save_file({k: v.clone() for k, v in state.items()}, folder / "net.safetensors")
    st.save_model(model, folder / "tied.safetensors")
    layers = nn.Sequential(model.table, *model.blocks, model.head)
    torch.save({"step": 3, "model": layers}, folder / "module.pt")
    return folder


@pytest.fixture(autouse=True)
def _stream(monkeypatch):
    monkeypatch.setenv("TENSORWEIR_HOST_MODE", "stream")


def filled(model, state, **keywords):
    model.load_state_dict(state, **keywords)
    return model


def by_safe_open(folder):
    with safetensors.safe_open(folder / "net.safetensors", framework="pt") as file:
        state = {name: file.get_slice(name)[:] for name in file.offset_keys()}
    return filled(Net(), state)


def by_load_model(folder):
    st.load_model(model := Net(), folder / "tied.safetensors")
    return model


def by_open_file(folder):
    with (folder / "net.pth").open("rb") as file:
        return filled(Net(), torch.load(file, map_location=lambda storage, _: storage))


def by_fsspec(folder):
    """As Lightning opens a checkpoint."""
    with fsspec.filesystem("file").open(folder / "net.pth") as file:
        return filled(Net(), torch.load(file))


def file_first(folder):
    state = st.load_file(folder / "net.safetensors")
    return filled(Net(), collections.UserDict(state))


def renamed_and_cast(folder):
    state = torch.load(folder / "run.pt", map_location="cpu")["model"]
    return filled(Net(), {k.removeprefix("module."): v.half() for k, v in state.items()})


def by_hand(folder):
    model, state = Net(), st.load_file(folder / "net.safetensors")
    for name, parameter in model.named_parameters():
        parameter.data.copy_(state[name])
    return model


def by_data(folder):
    model, state = Net(), torch.load(folder / "net.pth")
    model.blocks[0].weight.data = torch.zeros(WIDTH, WIDTH)
    model.load_state_dict(state)
    model.blocks[1].weight = nn.Parameter(shared := torch.zeros(WIDTH, WIDTH))
    model.blocks[1].weight.data = state["blocks.2.weight"]
    del shared
    return model


def in_shards(folder):
    model, state = Net(), torch.load(folder / "net.pth")
    for name, tensor in state.items():
        model.load_state_dict({name: tensor}, strict=False)
    return model


def dispatched(folder, **keywords):
    with accelerate.init_empty_weights() if keywords else contextlib.nullcontext():
        model = Net()
    return accelerate.load_checkpoint_and_dispatch(model, str(folder / "net.pth"), **keywords)


WAYS = {
    "torch.load": lambda f: filled(Net(), torch.load(f / "net.pth")),
    "mmap": lambda f: filled(on_meta(), torch.load(f / "net.pth", mmap=True), assign=True),
    "an open file": by_open_file,
    "fsspec": by_fsspec,
    "file first": file_first,
    "a module": lambda f: torch.load(f / "module.pt", weights_only=False)["model"].bfloat16(),
    "load_file": lambda f: filled(Net(), st.load_file(f / "net.safetensors")),
    "assign": lambda f: filled(Net(), st.load_file(f / "net.safetensors"), assign=True),
    "meta": lambda f: filled(on_meta(), st.load_file(f / "net.safetensors"), assign=True),
    "to_empty": lambda f: filled(on_meta().to_empty(device="cpu"), torch.load(f / "net.pth")),
    "cast first": lambda f: filled(Net().bfloat16(), torch.load(f / "net.pth")),
    "cast last": lambda f: filled(Net(), torch.load(f / "net.pth")).to(torch.bfloat16),
    "inference mode": torch.inference_mode()(lambda f: filled(Net(), torch.load(f / "net.pth"))),
    "safe_open": by_safe_open,
    "load_model": by_load_model,
    "renames and casts": renamed_and_cast,
    "by hand": by_hand,
    ".data": by_data,
    "shards": in_shards,
    "dispatch": lambda f: dispatched(f, device_map="auto", dtype=torch.bfloat16),
    "dispatch with no map": dispatched,
}


def outcome(way, *arguments):
    torch.manual_seed(0)
    model = way(*arguments)
    with torch.no_grad():
        return model, [torch.rand(4), model(IDS), model(IDS)]


def assert_same(ours, expected):
    assert len(ours) == len(expected)
    assert all(map(same_bits, ours, expected))


@pytest.mark.parametrize("way", WAYS)
def test_a_way_of_loading_streams_and_writes_nothing(way, files, monkeypatch, capsys):
    _, expected = outcome(WAYS[way], files)
    monkeypatch.setenv("TENSORWEIR_SPILL_DIR", "off")
    monkeypatch.setattr(deferred.Deferred, "keep", only_unwritten(deferred.Deferred.keep))
    with patched():
        model, ours = outcome(WAYS[way], files)
    assert_same(ours, expected)
    large = [each for each in model.parameters() if each.dim() == 2]
    assert all(is_streamed(each) and each._weight.engine for each in large)
    assert not any(each._forward_pre_hooks for each in model.modules())
    assert not nn.modules.module._global_forward_pre_hooks
    assert "not streamed" not in capsys.readouterr().err


def only_unwritten(keep):
    def checked(weight, values):
        assert not weight.steps, f"the first values of {weight.name} were made"
        keep(weight, values)

    return checked


@pytest.mark.parametrize("way", ["before", "after", "map_location", "to_empty"])
def test_a_script_that_uses_a_gpu(way, files):
    def script():
        state = torch.load(files / "net.pth", map_location=DEVICE if "map" in way else None)
        if way == "to_empty":
            return filled(on_meta().to_empty(device=DEVICE), state)
        if way == "map_location":
            return filled(on_meta(), state, assign=True)
        return (
            filled(Net().to(DEVICE), state) if way == "before" else filled(Net(), state).to(DEVICE)
        )

    with SimulatedGpu(), torch.no_grad(), pytest.MonkeyPatch.context() as environment:
        expected = filled(Net(), torch.load(files / "net.pth")).to(DEVICE)(IDS.to(DEVICE)).cpu()
        environment.setenv("TENSORWEIR_RESIDENT", "0")
        environment.setenv("TENSORWEIR_SPILL_DIR", "off")
        with patched():
            model = script()
            assert_same([model(IDS.to(DEVICE)).cpu() for _ in range(2)], [expected] * 2)
        assert is_streamed(model.blocks[1].weight)


def test_a_pickled_module_streams_to_a_gpu(files, monkeypatch):
    def script():
        model = torch.load(files / "module.pt", weights_only=False)["model"].to(DEVICE)
        return model, [model(IDS.to(DEVICE)).cpu() for _ in range(2)]

    with SimulatedGpu(), torch.no_grad():
        _, expected = script()
        monkeypatch.setenv("TENSORWEIR_RESIDENT", "0")
        with patched():
            model, ours = script()
        assert_same(ours, expected)
        assert is_streamed(model[1].weight)


def test_a_new_model_on_a_gpu_becomes_an_ordinary_one():
    with SimulatedGpu(), torch.no_grad():
        expected = seeded(Net).to(DEVICE)(IDS.to(DEVICE)).cpu()
        with patched():
            model = seeded(Net).to(DEVICE)
            assert same_bits(model(IDS.to(DEVICE)).cpu(), expected)
        assert not any(is_streamed(each) or each.is_cpu for each in model.parameters())
        assert not model._forward_pre_hooks


def test_weights_that_no_checkpoint_replaces_keep_their_values(files, monkeypatch, capsys):
    def partly():
        state = {k: v for k, v in torch.load(files / "net.pth").items() if "blocks.0" in k}
        return filled(Net().double().float(), state, strict=False)

    plain, expected = outcome(partly)
    monkeypatch.setattr(_scale, "_ALLOWANCE", 1 << 20)
    with patched():
        model, ours = outcome(partly)
    assert_same(ours, expected)
    assert_same(list(model.parameters()), list(plain.parameters()))
    assert is_streamed(model.blocks[0].weight) and type(model.head.weight) is nn.Parameter
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "not streamed" in each]
    assert "table.weight and " in line and "MiB" in line and "missing" in line


@pytest.mark.parametrize("name", ["llama", "t5", "bert", "wav2vec2", "wan", "unet"])
def test_a_real_class_is_initialised_as_usual(name, monkeypatch):
    def built():
        model = seeded(ARCHITECTURES[name].build)
        return [torch.rand(4), *model.state_dict().values()]

    expected = built()
    monkeypatch.setattr(_scale, "LEAST_BYTES", 256)
    with patched():
        ours = built()
        assert any(map(deferred.is_unmade, ours))
    assert_same(ours, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("init", [nn.init.normal_, nn.init.uniform_, nn.init.trunc_normal_])
def test_generators_move_on_as_usual(init, dtype):
    def drawn():
        own, holder = torch.Generator().manual_seed(1), nn.Module()
        holder.weight = nn.Parameter(torch.empty(777, 1021, dtype=dtype))
        init(holder.weight, generator=own)
        init(holder.weight[:9, 3:], generator=own)
        return [own.get_state(), holder.weight]

    expected = drawn()
    with patched():
        ours = drawn()
    assert deferred.is_unmade(ours[1])
    assert_same(ours, expected)


def test_training_from_nothing_and_resuming_over_the_same_file(tmp_path):
    def train(path):
        torch.manual_seed(0)
        for _ in range(3):
            model = Net()
            optimiser = torch.optim.Adam(model.parameters())
            if path.exists():
                saved = torch.load(path)
                model.load_state_dict(saved["model"])
                optimiser.load_state_dict(saved["optimizer"])
                kinds = {
                    type(t) for each in saved["optimizer"]["state"].values() for t in each.values()
                }
                assert kinds == {torch.Tensor}
            model(IDS).square().mean().backward()
            optimiser.step()
            torch.save({"model": model.state_dict(), "optimizer": optimiser.state_dict()}, path)
        return list(model.parameters())

    expected = train(tmp_path / "plain.pt")
    with patched():
        assert_same(train(tmp_path / "ours.pt"), expected)


def test_a_new_model_can_be_saved_and_scripted(tmp_path):
    def script():
        model = seeded(Net)
        torch.save(model.state_dict(), tmp_path / "a")
        st.save_model(seeded(Net), tmp_path / "b")
        saved = *torch.load(tmp_path / "a").values(), *st.load_file(tmp_path / "b").values()
        loaded = filled(Net(), torch.load(tmp_path / "a"))
        results = [torch.jit.script(each)(IDS) for each in (seeded(Net), loaded)]
        results.append(torch.jit.trace(seeded(Net), IDS, check_trace=False)(IDS))
        (loaded := filled(Net(), torch.load(tmp_path / "a")))(IDS)
        results += [torch.jit.script(loaded)(IDS), torch.jit.trace(loaded, IDS)(IDS)]
        return [*(each + 0 for each in saved), *results]

    expected = script()
    with patched():
        assert_same(script(), expected)


def test_the_replacements_pass_for_the_originals(files):
    with patched():
        assert pickle.loads(pickle.dumps(torch.load)) is torch.load
        file = safetensors.safe_open(files / "net.safetensors", "pt")
        assert isinstance(file, safetensors.safe_open) and safetensors.safe_open | None
        with pytest.raises(safetensors.SafetensorError):
            file.get_tensor("lost")


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


def test_data_is_read_as_usual(tmp_path):
    x = torch.randn(600, 600)
    layer = {"opt_model.fc.weight": x.clone()}
    data = {"x": x, "train.x": x + 1, "weight": x + 2, "rows": [x[0], x + 3], "none": x[:0].clone()}
    torch.save(
        {"data": data, "optimizer": {"m": {"fc.weight": x + 4}}, "model": layer}, tmp_path / "a"
    )
    st.save_file({"x": x, "train.x": x + 1}, tmp_path / "b")
    with patched():
        loaded, other = torch.load(tmp_path / "a"), st.load_file(tmp_path / "b")
    assert is_streamed(loaded["model"]["opt_model.fc.weight"])
    with (tmp_path / "a").open("r+b") as file:  # which a mapping would show
        file.write(bytes((tmp_path / "a").stat().st_size))
    ours = loaded["data"]
    tensors = [ours["x"], ours["train.x"], ours["weight"], ours["rows"][1]]
    tensors.append(loaded["optimizer"]["m"]["fc.weight"])
    assert_same(tensors, [x + n for n in range(5)])
    assert {type(each) for each in (*tensors, *other.values())} == {torch.Tensor}
    assert ours["rows"][0].data_ptr() == ours["x"].data_ptr() and ours["none"].shape == (0, 600)


def test_a_weight_that_a_pickled_object_shares_is_read_as_usual(tmp_path):
    x = torch.randn(600, 600)
    torch.save({"model": {"fc.weight": x}, "other": Holder(x[1])}, tmp_path / "a")
    with patched():
        loaded = torch.load(tmp_path / "a", weights_only=False)
        with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
            torch.load(tmp_path / "a")
    loaded["model"]["fc.weight"].add_(1)
    assert same_bits(loaded["other"].tensor, x[1] + 1)


def test_a_model_and_its_state_dict_share_no_edits_and_outlive_their_file(files, tmp_path):
    path, expected = shutil.copy(files / "net.pth", tmp_path), torch.load(files / "net.pth")
    with patched():
        state = torch.load(path)
        model = filled(Net(), state)
        state["head.weight"].add_(1)
        torch.save({}, path)
        os.unlink(path)
        assert same_bits(state["table.weight"], expected["table.weight"] + 1)
        assert_same(list(model.state_dict().values()), list(expected.values()))


def test_a_parameter_that_shares_its_memory_gets_a_copy(files, monkeypatch, capsys):
    model = Net()
    view = model.blocks[0].weight.detach().numpy()
    monkeypatch.setattr(_scale, "_ALLOWANCE", 1 << 20)
    with patched():
        filled(model, state := torch.load(files / "net.pth"))
    assert same_bits(torch.from_numpy(view), state["blocks.0.weight"])
    assert is_streamed(model.blocks[1].weight)
    assert "blocks.0.weight of Net, 1.0" in capsys.readouterr().err


def old_format(path):
    torch.save(Net().state_dict(), path, _use_new_zipfile_serialization=False)
    return lambda: filled(on_meta(), torch.load(path), assign=True)


def in_memory(path):
    torch.save(Net().state_dict(), path)
    return lambda: filled(on_meta(), torch.load(io.BytesIO(path.read_bytes())), assign=True)


def as_bytes(path):
    st.save_model(Net(), path)
    return lambda: st.load(path.read_bytes())


def scripted(path):
    torch.jit.script(Net()).save(path)
    return lambda: torch.jit.load(path)


@pytest.mark.parametrize("save", [old_format, in_memory, as_bytes, scripted])
def test_a_large_file_that_cannot_stream_gets_one_line(save, tmp_path, monkeypatch, capsys):
    load = save(tmp_path / "a")
    monkeypatch.setattr(_scale._core, "limits", lambda: (8 << 20, 8 << 20, "a test"))
    with patched():
        load()
    (line,) = capsys.readouterr().err.splitlines()
    assert ": 6.3" in line and "state_dict()" in line


@pytest.mark.parametrize("spill_dir", ["", "off"])
def test_first_values_that_outgrow_memory_get_one_line(spill_dir, monkeypatch, capsys):
    def built():
        torch.manual_seed(0)
        model = nn.Module()
        for name in "abcdef":
            setattr(model, name, nn.Parameter(torch.empty(WIDTH, WIDTH).normal_()))
        return list(model.parameters())

    expected = built()
    monkeypatch.setenv("TENSORWEIR_SPILL_DIR", spill_dir)
    monkeypatch.setattr(_scale._core, "limits", lambda: (2 << 20, 2 << 20, "a test"))
    with patched():
        assert_same(built(), expected)
    (line,) = capsys.readouterr().err.splitlines()
    assert "Module.a and other" in line and "2.06 MiB" in line and "meta device" in line


def test_edits_that_spill_get_one_line(files, monkeypatch, capsys):
    monkeypatch.setattr(_scale, "_ALLOWANCE", 2 << 20)
    with patched():
        for tensor in torch.load(files / "net.pth").values():
            tensor.mul_(2)
    (line,) = capsys.readouterr().err.splitlines()
    assert "spill file, 2.22 MiB so far" in line


def test_compiled_code_draws_as_usual():
    def draw():
        first = torch.randn(5)
        torch._dynamo.graph_break()
        return [first, torch.rand(5, generator=torch.Generator()), torch.randn(5)]

    torch.manual_seed(0)
    expected = draw()
    with patched():
        torch.manual_seed(0)
        assert_same(torch.compile(draw, backend="eager")(), expected)


def test_what_a_constructor_draws_is_as_usual():
    class Drawing(nn.Module):
        def __init__(self):
            super().__init__()
            own = torch.Generator().manual_seed(1)
            self.a = nn.Parameter(torch.rand(300, 301, generator=own, dtype=torch.bfloat16) * 3 - 1)
            self.b = nn.Parameter(torch.randn(300, 301).div(torch.tensor(7.0)).t().contiguous())
            self.c = nn.Parameter(torch.randn(300, 301, requires_grad=True))
            self.noise, self.count = torch.randn(300, 301), torch.randint(9, (1,), generator=own)

        def forward(self):
            return [self.a, self.b, self.c, self.noise, self.count, torch.randn(300, 301)]

    torch.manual_seed(0)
    expected = Drawing()()
    with patched():
        torch.manual_seed(0)
        model = Drawing()
        assert all(map(deferred.is_unmade, model.parameters()))
        ours = model()
    assert_same(ours, expected)
    assert list(map(type, ours)) == list(map(type, expected))


def test_a_small_model_is_left_alone(files, monkeypatch, capsys):
    monkeypatch.delenv("TENSORWEIR_HOST_MODE")
    with patched():
        model, _ = outcome(WAYS["torch.load"], files)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert capsys.readouterr().err == ""
