"""Who sees an edit: tensors that share memory, forked children and other processes."""

import os
import pickle
import signal
import threading
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import safetensors.torch
import torch
from support.architectures import ARCHITECTURES, IDS
from support.models import STREAMED, Toy, attached, is_streamed, on_meta, same_bits, seeded
from support.workers import report
from torch import nn

import tensorweir
from tensorweir._runtime.blocks import block_of

X = torch.randn(3, 640, generator=torch.Generator().manual_seed(0))
BLOCK = 640 * 640 * 4
KINDS = {"streamed": {}, "mapped": {"host_mode": "auto", "host_budget": None}}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def one_tensor_twice(blocks):
    shared = torch.ones(640, 640) / 640
    blocks[0].weight.data = blocks[1].weight.data = shared
    blocks[0].weight.mul_(3)
    return shared


def another_modules_data(blocks):
    table = seeded(lambda: nn.Embedding(640, 640))
    blocks[0].weight.data = table.weight.data
    return table.weight


def a_view(blocks):
    whole = torch.ones(640, 640) / 640
    blocks[0].weight.data = whole.T
    return whole


def an_array(blocks):
    array = numpy.ones((640, 640), numpy.float32) / 640
    blocks[0].weight.data = torch.from_numpy(array)
    return array


def one_that_an_array_views(blocks):
    tensor = torch.ones(640, 640) / 640
    array = tensor.numpy()
    blocks[0].weight.data = tensor
    return array


@pytest.mark.parametrize(
    "tie", [one_tensor_twice, another_modules_data, a_view, an_array, one_that_an_array_views]
)
def test_assigning_to_data_shares_memory(tie, tmp_path):
    pair = attached(Toy, tmp_path)
    others = [tie(model.blocks) for model in pair]
    for _ in range(2):
        assert same_bits(*(model(X) for model in pair))
        for model, other in zip(pair, others, strict=True):
            other[3] += 0.5
            model.blocks[0].weight[5] -= 0.25
        assert same_bits(*map(torch.as_tensor, others))


def test_an_assigned_tensor_is_spilled_once_nothing_else_has_it(tmp_path):
    pair = reference, model = attached(Toy, tmp_path)
    for each in pair:
        kept = [block.weight.data * 2 for block in each.blocks]
        for block, values in zip(each.blocks, kept, strict=True):
            block.weight.data = values.T
    assert tensorweir.stats(model).backed == 0
    del kept, values
    assert same_bits(model(X), reference(X))
    assert tensorweir.stats(model).backed == 6 * BLOCK


def test_assigning_within_a_block_ties_the_weights(tmp_path):
    pair = attached(lambda: nn.Sequential(Toy()), tmp_path)
    for model in pair:
        a, b = model[0].blocks[:2]
        tie = a.register_forward_hook(lambda a, *_, b=b: setattr(b.weight, "data", a.weight.data))
        model(X)
        tie.remove()
        a.weight.mul_(2)
    assert same_bits(*(model(X) for model in pair))


def fork(function):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            torch.set_num_threads(1)
            os._exit(0 if function() else 1)
        finally:
            os._exit(2)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("through", ["the weight", "a plain tensor"])
def test_a_childs_edit_is_its_own(through, tmp_path):
    reference, model = attached(Toy, tmp_path)
    weight = model.blocks[0].weight
    plain = torch.from_dlpack(weight.data)

    def edit():
        (weight if through == "the weight" else plain).zero_()
        return not (weight.any() or plain.any())

    assert fork(edit)() == 0
    assert same_bits(model(X), reference(X))


def test_a_parents_edit_is_its_own(tmp_path):
    reference, model = attached(Toy, tmp_path)
    weight = model.blocks[0].weight
    plain = torch.from_dlpack(weight.data)
    wait, go = os.pipe()
    result = fork(lambda: os.read(wait, 1) and same_bits(weight, reference.blocks[0].weight))
    weight.zero_()
    os.write(go, b".")
    assert result() == 0 and not plain.any()
    weight.add_(1)
    assert plain.all() and tensorweir.stats(model).bytes_written == 2 * BLOCK
    os.close(wait), os.close(go)


@pytest.mark.parametrize("work", ["runs", "edits", "converts", "saves", "loads"])
def test_a_fork_while_another_thread_works(work, tmp_path):
    reference, model = attached(Toy, tmp_path, host_budget="6MiB")
    (tmp_path / "other").mkdir()
    expected, done, errors = reference(X), threading.Event(), []
    works = {
        "runs": lambda: model(X),
        "edits": lambda: model.blocks[1].weight.data.mul_(1),
        "converts": lambda: setattr(weight := model.blocks[2].weight, "data", weight.data * 1),
        "saves": lambda: torch.save(model.state_dict(), tmp_path / "saved.pt"),
        "loads": lambda: tensorweir.load(tmp_path / "other", **STREAMED),
    }
    seeded(ARCHITECTURES["llama"].build).save_pretrained(tmp_path / "other")
    works[work]()

    def keep_working():
        try:
            with torch.no_grad():
                while not done.is_set():
                    works[work]()
        except Exception as error:
            errors.append(error)

    def in_child():
        for name in ("edits", "converts", "runs"):
            works[name]()
        return torch.allclose(model(X), expected, atol=1e-5)

    thread = threading.Thread(target=keep_working)
    thread.start()
    try:
        codes = [fork(in_child)() for _ in range(4)]
    finally:
        done.set()
        thread.join()
    assert codes == [0] * 4 and not errors and same_bits(model(X), expected)


def of_kind(kind, folder, **options):
    """In a file where fp32 weights lie aligned, so that `attach` can leave them there."""
    reference, path = seeded(Toy), folder / "model.safetensors"
    for padding in ("", " " * 8):
        data = safetensors.torch.save(reference.state_dict(), {"": padding})
        if int.from_bytes(data[:8], "little") % 16 == 8:
            path.write_bytes(data)
    return reference, tensorweir.attach(on_meta(Toy), path, **(STREAMED | KINDS[kind] | options))


def shared_bytes():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "/dev/shm/torch" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def test_models_reach_a_spawned_worker(tmp_path):
    models, expected = [], []
    for kind in KINDS:
        (tmp_path / kind).mkdir()
        pair = of_kind(kind, tmp_path / kind)
        for each in pair:
            each.blocks[3].weight = each.blocks[2].weight
            each.blocks[1].weight[7] += 1
        (tmp_path / kind / "model.safetensors").unlink()
        expected.append(pair[0](X))
        models.append(pair[1])
    context, before = torch.multiprocessing.get_context("spawn"), shared_bytes()
    ours, theirs = context.Pipe()
    worker = context.Process(target=report, args=(models, X.numpy(), theirs))
    worker.start()
    theirs.close()
    results = ours.recv()
    worker.join()
    for (output, is_tied, _), wanted in zip(results, expected, strict=True):
        assert same_bits(torch.from_numpy(output), wanted) and is_tied
    assert [mapped >= 4 * BLOCK for *_, mapped in results] == [False, True]
    assert shared_bytes() - before < 1.5 * BLOCK  # the edited mapping


def sent(value):
    """As a queue or a pool passes it."""
    return pickle.loads(ForkingPickler.dumps(value))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sent_model_is_whole_and_separate(kind, tmp_path):
    reference, model = of_kind(kind, tmp_path)
    twin = sent(model)
    weight = twin.blocks[0].weight
    assert same_bits(twin(X), reference(X)) and block_of(twin) is not None
    assert isinstance(weight, nn.Parameter) and weight.requires_grad
    assert is_streamed(weight) == (kind == "streamed")
    weight.zero_()
    assert same_bits(model(X), reference(X)) and not same_bits(twin(X), reference(X))


def test_a_frameworks_model_is_sent(tmp_path):
    seeded(ARCHITECTURES["mixtral"].build).save_pretrained(tmp_path, max_shard_size="40KB")
    model = tensorweir.load(tmp_path, dtype=torch.bfloat16, **STREAMED)
    assert same_bits(sent(model)(IDS).logits, model(IDS).logits)


def test_a_worker_knows_that_the_file_has_changed(tmp_path):
    _, model = attached(Toy, tmp_path)
    data = ForkingPickler.dumps(model)
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(tensorweir.CheckpointError, match=r"model\.safetensors.*written to"):
        pickle.loads(data)(X)


@pytest.mark.parametrize("kind", KINDS)
def test_share_memory_copies_nothing_and_refuses_training(kind, tmp_path):
    reference, model = of_kind(kind, tmp_path, spill_dir=False)
    before = shared_bytes()
    model.share_memory()
    assert shared_bytes() - before < BLOCK and same_bits(model(X), reference(X))
    with torch.enable_grad():
        model(X).sum().backward()
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    with pytest.raises(tensorweir.Error, match="other processes would not see"):
        torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_model_trains_until_it_is_sent(kind, tmp_path):
    def step(model):
        with torch.enable_grad():
            model(X).sum().backward()
        torch.optim.SGD(model.parameters()).step()

    reference, model = of_kind(kind, tmp_path)
    step(reference)
    step(model.share_memory())
    assert same_bits(model(X), reference(X))
    ForkingPickler.loads(ForkingPickler.dumps(model))
    with pytest.raises(tensorweir.Error, match="other processes would not see"):
        step(model)
    with pytest.raises(tensorweir.Error, match="other processes would not see"):
        step(model.share_memory())
