"""Inside its block a streamed weight is plain memory, and every rule for a weight still holds."""

import copy
import ctypes
import dataclasses
import gc
import pickle
import threading
import weakref

import pytest
import torch
from safetensors.torch import save_file
from support.models import STREAMED, is_streamed, on_meta, same_bits, seeded
from torch import nn

import tensorweir
from tensorweir import _core
from tensorweir._runtime.feed import Feed
from tensorweir._runtime.loan import Loan

WIDTH = 640
WEIGHT = 4 * WIDTH * WIDTH
X = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0))
MODES = {
    "mapped": {"host_mode": "mmap"},
    "streamed": {},
    "split": {"host_budget": "4MiB"},
}


class Block(nn.Module):
    def __init__(self, layers=3):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = torch.tanh(layer(x))
        return x


def stack(block=Block):
    return nn.Sequential(*(block() for _ in range(4))).requires_grad_(False)


def running(forward):
    """Builds two blocks with that `forward`, which takes their layers and their input."""

    class Custom(Block):
        def forward(self, x):
            return forward(self.layers, x)

    return lambda: nn.Sequential(Custom(), Custom()).requires_grad_(False)


@pytest.fixture(params=MODES)
def options(request):
    return MODES[request.param]


def attached(build, folder, **options):
    """With the data on a multiple of 16 bytes, so that a mapped weight is lent where it lies."""
    reference, path = seeded(build), folder / "model.safetensors"
    for padding in ("", "8 bytes."):
        save_file(reference.state_dict(), path, {"padding": padding})
        if path.stat().st_size % 16 == 0:
            return reference, tensorweir.attach(on_meta(build), path, **(STREAMED | options))


@pytest.fixture
def pair(tmp_path, options):
    return attached(stack, tmp_path, **options)


def agree(pair, passes=3):
    return all(same_bits(*(model(X) for model in pair)) for _ in range(passes))


def gradients_agree(pair):
    for model in pair:
        model(X).square().sum().backward()
    return all(
        a.grad is b.grad or same_bits(a.grad, b.grad)
        for a, b in zip(*(model.parameters() for model in pair), strict=True)
    )


def by_address(tensor):
    """As a kernel reads it, with no help from a subclass."""
    address = torch.Tensor.data_ptr(tensor)
    raw = bytearray(ctypes.string_at(address, tensor.nbytes))
    return torch.frombuffer(raw, dtype=tensor.dtype).view(tensor.shape)


def test_a_kernel_gets_real_memory_from_the_first_call_on(pair):
    seen = []
    for model in pair:
        for layer in model[2].layers:
            layer.register_forward_pre_hook(lambda each, _: seen.append(by_address(each.weight)))
    assert agree(pair)
    assert all(same_bits(seen[at], seen[at % 3]) for at in range(18))
    assert all(map(is_streamed, pair[1].parameters()))
    assert tensorweir.stats(pair[1]).bytes_written == 0


def test_addresses_stay_good_while_later_weights_are_asked_for(tmp_path):
    class Fused(Block):
        def forward(self, x):
            addresses = [self.layers[0].weight.data_ptr(), self.layers[1].weight.data.data_ptr()]
            addresses.append(list(self.parameters())[2].data_ptr())
            for address in addresses:
                raw = bytearray(ctypes.string_at(address, WEIGHT))
                x = x @ torch.frombuffer(raw, dtype=torch.float32).view(WIDTH, WIDTH).clone()
            return x

    pair = attached(lambda: stack(Fused), tmp_path, host_budget="9MiB", spill_dir=False)
    assert agree(pair)


@pytest.mark.parametrize(("mode", "calls"), [("mapped", 4), ("streamed", 4), ("split", 12)])
def test_one_call_into_the_library_for_each_group(mode, calls, tmp_path, monkeypatch):
    pair = attached(stack, tmp_path, **MODES[mode])
    assert agree(pair)
    leases, acquire = [], Feed.acquire

    def counting(*arguments):
        lease = acquire(*arguments)
        leases.extend([len(lease.addresses)] if lease else [])
        return lease

    monkeypatch.setattr(Feed, "acquire", counting)
    assert agree(pair, 1)
    assert leases == [12 // calls] * calls


def by_kernel(layer):
    ctypes.memset(layer.weight.data_ptr() + 4 * 1001, 0, 4)


def by_unseen_kernel(layer):
    values = by_address(layer.weight) * 0.5
    ctypes.memmove(torch.Tensor.data_ptr(layer.weight), values.data_ptr(), values.nbytes)


def assign(layer):
    held = layer.weight
    held.data = held.data * 0.5
    held.add_(0.25)


def through_the_wrapper(layer):
    held = layer.weight
    next(layer.parameters()).mul_(0.5)
    held.add_(0.25)


EDITS = {
    "in place": lambda layer: layer.weight.mul_(0.5),
    "a view": lambda layer: layer.weight.t()[3].zero_(),
    "data": lambda layer: layer.weight.data.add_(0.125),
    "assign": assign,
    "transpose": lambda layer: layer.weight.t_(),
    "set": lambda layer: layer.weight.set_(layer.weight * 0.5),
    "wrapper": through_the_wrapper,
    "replace": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 2, False)),
    "kernel": by_kernel,
    "unseen kernel": by_unseen_kernel,
    "as a kernel, in one element": lambda layer: layer.weight[5].data[6].add_(1),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_a_block_lasts(pair, edit, mode, tmp_path):
    stored = (tmp_path / "model.safetensors").read_bytes()

    def hook(layer, _):
        EDITS[edit](layer)

    with mode():
        # Only a weight's first call is searched for writes that PyTorch is not told of.
        assert "kernel" in edit or agree(pair)
        hooks = [model[1].layers[1].register_forward_pre_hook(hook) for model in pair]
        assert agree(pair, 2)
        for handle in hooks:
            handle.remove()
        assert agree(pair)
    assert all(map(same_bits, *(model.parameters() for model in pair)))
    assert (tmp_path / "model.safetensors").read_bytes() == stored


def test_an_edit_that_cannot_last_raises_and_leaves_no_trace(options, tmp_path):
    pair = attached(stack, tmp_path, spill_dir=False, **options)
    assert agree(pair)

    def edit(layer, _):
        layer.weight.zero_()

    with (
        pair[1][1].layers[1].register_forward_pre_hook(edit),
        pytest.raises(tensorweir.BudgetError, match="spill_dir"),
    ):
        pair[1](X)
    assert agree(pair)


@pytest.mark.parametrize(
    "keep", [lambda w: w, lambda w: w.detach(), lambda w: w.t()[5:], lambda w: w.data[1]]
)
def test_a_weight_that_a_hook_keeps_stays_right_and_takes_no_room(pair, keep):
    assert agree(pair)
    kept = [], []
    for model, own in zip(pair, kept, strict=True):
        for layer in (model[0].layers[0], model[2].layers[2]):
            layer.register_forward_pre_hook(lambda each, _, own=own: own.append(keep(each.weight)))
    assert agree(pair, 2)
    assert all(map(same_bits, *kept)) and all(map(is_streamed, kept[1]))
    for own in kept:
        own[0].mul_(2)
    assert agree(pair)
    assert all(map(same_bits, *kept))


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.detach(), lambda w: w.t()[5:]])
def test_an_array_of_a_weight_keeps_its_values_and_refuses_edits(pair, view):
    kept = [], []
    for model, own in zip(pair, kept, strict=True):
        for block in model:
            block.layers[0].register_forward_pre_hook(
                lambda each, _, own=own: own.append(view(each.weight).numpy())
            )
    assert agree(pair)
    assert all(same_bits(*map(torch.tensor, both)) for both in zip(*kept, strict=True))
    assert not any(each.flags.writeable for each in kept[1])


@pytest.mark.parametrize("passes", [0, 2])
def test_a_hook_edits_a_weight_and_reads_it_from_the_state_dict(pair, passes):
    def edit(layer, inputs):
        weight = layer.weight.mul_(2)
        return inputs[0] / layer.state_dict()["weight"].norm() * weight.max()

    assert agree(pair, passes)
    for model in pair:
        model[2].layers[1].register_forward_pre_hook(edit)
    assert agree(pair)


def test_a_weight_first_seen_without_grad_still_gets_its_gradient(options, tmp_path):
    def scaled(layers, x):
        for layer in layers:
            with torch.no_grad():
                scale = layer.weight.abs().max()
            x = layer(x) / scale
        return x

    pair = [each.requires_grad_() for each in attached(running(scaled), tmp_path, **options)]
    assert gradients_agree(pair) and gradients_agree(pair)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("given", [{}, {"host_mode": "auto", "host_budget": None}])
def test_a_model_can_be_scripted(given, tmp_path):
    reference, model = attached(stack, tmp_path, **given)
    assert agree((reference, model)) and agree((reference, torch.jit.script(model)))


def test_views_in_local_variables_take_no_room_and_keep_their_edits(options, tmp_path):
    def forward(layers, x):
        a, b, c = (layer.weight.t() for layer in layers)
        x = x @ c @ b @ a
        next(layers.parameters()).mul_(0.5)
        a.add_(0.125)
        return layers[0](x)

    assert agree(attached(running(forward), tmp_path, **options))


def test_an_rnn_needs_room_for_one_layer_only(tmp_path):
    pair = attached(lambda: nn.LSTM(320, 320, 4), tmp_path, host_budget="4MiB", spill_dir=False)
    with torch.no_grad():
        assert same_bits(*(model(X[:, :320])[0] for model in pair))


@pytest.mark.parametrize("around", [torch.vmap, torch.autocast("cpu")], ids=["vmap", "autocast"])
def test_a_mode_that_begins_inside_a_block(around, options, tmp_path):
    def forward(layers, x):
        return around(lambda x: layers[2](layers[1](layers[0](x))))(x).float()

    pair = [each.requires_grad_() for each in attached(running(forward), tmp_path, **options)]
    with torch.no_grad():
        assert agree(pair, 1)
    assert gradients_agree(pair)


def test_a_symbolic_trace_refers_to_the_weights(tmp_path):
    reference, model = attached(running(lambda layers, x: x @ layers[0].weight.t()), tmp_path)
    traced = torch.fx.symbolic_trace(model)
    assert agree((reference, traced))
    assert set(traced.state_dict()) == {"0.layers.0.weight", "1.layers.0.weight"}


def test_a_block_sees_and_sets_what_autograd_keeps_on_a_weight(options, tmp_path):
    seen = []

    def forward(layers, x):
        layers[0].weight.requires_grad = not layers[0].weight.requires_grad
        layers[1].weight.requires_grad_().grad = None
        seen.append(layers[2].weight.grad is None)
        layers[2].weight.requires_grad = True
        layers[2].weight.register_hook(lambda gradient: 2 * gradient)
        layers[2].weight.register_post_accumulate_grad_hook(lambda _: None)
        return layers[2](layers[1](layers[0](x)))

    pair = attached(running(forward), tmp_path, **options)
    assert all(gradients_agree(pair) for _ in range(3))
    assert seen == [True] * 4 + [False] * 8


def test_a_replica_for_data_parallel_runs_itself(pair):
    replica = pair[1][0]._replicate_for_data_parallel()
    replica.layers = nn.ModuleList()
    assert replica(X) is X


def test_a_small_edit_through_data_in_a_compiled_block_lasts(tmp_path):
    def forward(layers, x):
        layers[0].weight.data[5, 7] += 1
        return layers[0](x)

    pair = attached(running(forward), tmp_path)
    for block in pair[1]:
        block.compile(backend="eager")
    assert agree(pair)


def test_the_compiler_never_traces_the_lending(tmp_path):
    def forward(layers, x):
        return layers[1](layers[0](x))

    sources = []

    def backend(graph, _):
        sources.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    pair = attached(running(torch.compile(forward, backend=backend)), tmp_path)
    assert agree(pair, 2)
    assert sources and not any("_runtime/" in source for source in sources)


def test_a_compiled_function_serves_every_view(tmp_path):
    graphs = []

    def project(x, weight):
        return x @ weight.data + weight.requires_grad

    def forward(layers, x):
        return project(project(x, layers[0].weight), layers[1].weight)

    reference, model = attached(running(forward), tmp_path)
    expected = reference(X)
    project = torch.compile(project, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    assert all(same_bits(model(X), expected) for _ in range(2)) and len(graphs) == 1


def test_ctrl_c_as_a_loan_ends_loses_no_edit(tmp_path, monkeypatch):
    def forward(layers, x):
        layers[0].weight.mul_(0.5)
        return layers[1](x)

    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    reference, model = attached(running(forward), tmp_path, host_budget="4MiB")
    reference[0](X)
    monkeypatch.setattr(Loan, "end", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model[0](X)
    assert tensorweir.stats(model).backed == WEIGHT
    assert all(map(same_bits, reference.parameters(), model.parameters()))


def test_other_threads_and_parameters_see_the_wrapper(pair):
    layer, seen = pair[1][1].layers[0], []
    wrapper = layer.weight

    def look(*_):
        thread = threading.Thread(target=lambda: seen.append(layer.weight))
        thread.start()
        thread.join()
        seen.extend(layer.parameters())
        assert not is_streamed(layer.weight) and isinstance(layer.weight, nn.Parameter)

    layer.register_forward_pre_hook(look)
    assert agree(pair)
    assert len(seen) == 6 and all(each is wrapper for each in seen)


def test_weights_that_a_call_passes_over_are_not_read(tmp_path):
    class Routed(Block):
        def __init__(self):
            super().__init__(6)
            self.chosen = range(6)

        def forward(self, x):
            return sum(self.layers[index](x) for index in self.chosen)

    pair = attached(lambda: stack(Routed), tmp_path, host_budget="128MiB")
    assert agree(pair, 2)
    for block in (*pair[0], *pair[1]):
        block.chosen = [4]
    assert agree(pair, 6)
    before = tensorweir.stats(pair[1]).bytes_read
    assert agree(pair, 4)
    assert tensorweir.stats(pair[1]).bytes_read - before <= 20 * WEIGHT


def test_gradients_reach_the_weights_and_the_graph_holds_none(pair):
    for model in pair:
        model.requires_grad_(False)(X), model(X)
        model.requires_grad_(True)(X).square().sum().backward()
    assert all(
        same_bits(a.grad, b.grad) for a, b in zip(*(m.parameters() for m in pair), strict=True)
    )


@pytest.mark.parametrize("edited", ["weight", "activation"])
def test_an_edit_before_the_backward_pass_raises(pair, edited):
    for model in pair:
        outputs = []
        model[1].register_forward_hook(lambda _, __, y, outputs=outputs: outputs.append(y))
        loss = model(X.clone().requires_grad_()).sum()
        with torch.no_grad():
            (model[2].layers[0].weight if edited == "weight" else outputs[0]).mul_(2)
        with pytest.raises(RuntimeError, match="inplace operation"):
            loss.backward()


def test_copies_run_by_block_and_pickles_are_ordinary(pair):
    twin, seen = copy.deepcopy(pair[1]), []
    twin[0].layers[0].register_forward_pre_hook(
        lambda each, _: seen.append(is_streamed(each.weight))
    )
    assert agree((pair[0], twin)) and seen == [False] * 3
    assert agree((pair[0], pickle.loads(pickle.dumps(pair[1]))))


def test_a_dropped_model_needs_no_collection(options, tmp_path):
    gc.disable()
    try:
        pair = attached(stack, tmp_path, **options)
        assert agree(pair)
        engine = weakref.ref(pair[1][0].layers[0].weight._weight.engine)
        del pair
        assert engine() is None
    finally:
        gc.enable()


def mapping_of(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            first, end = (int(each, 16) for each in line.split()[0].split("-"))
            if first <= tensor.data_ptr() < end:
                return line.split()[1], line.split()[-1]


def test_a_model_that_fits_lies_on_a_private_mapping(tmp_path):
    reference, path = seeded(stack).bfloat16(), tmp_path / "model.safetensors"
    save_file(reference.state_dict(), path)
    stored = path.read_bytes()
    model, other = (
        tensorweir.attach(on_meta(stack), path, dtype="bf16", device="cpu") for _ in range(2)
    )
    for weight in model.parameters():
        assert type(weight) is nn.Parameter and mapping_of(weight) == ("rw-p", str(path))
    stats = tensorweir.stats(model)
    assert (stats.mapped, stats.ram, stats.window) == (6 * WEIGHT, 0, 0)
    model[0].layers[0].weight.zero_()
    assert same_bits(other(X.bfloat16()), reference(X.bfloat16()))
    assert path.read_bytes() == stored
    with path.open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\xff" * 4)
    with pytest.raises(tensorweir.CheckpointError, match=r"model\.safetensors"):
        other(X.bfloat16())


def test_copies_in_ram_give_way_when_the_room_falls(tmp_path, monkeypatch):
    reference, path = seeded(stack).bfloat16(), tmp_path / "model.safetensors"
    save_file(reference.state_dict(), path)
    model = tensorweir.attach(on_meta(stack), path, device="cpu")
    pair, weights = (reference.float(), model), list(model.parameters())
    assert {type(each) for each in weights} == {nn.Parameter}
    assert tensorweir.stats(model).ram == 12 * WEIGHT
    for each in pair:
        each[1].layers[2].weight.data[3, 4] = 2
    limit, _, source = _core.limits()
    monkeypatch.setattr(_core, "limits", lambda: (limit, 6 * WEIGHT, source))
    engine = model._tensorweir.component.engine
    engine.options = dataclasses.replace(engine.options, host_budget=6 * WEIGHT)
    assert agree(pair)
    stats = tensorweir.stats(model)
    assert (stats.ram, stats.backed) == (0, WEIGHT)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
