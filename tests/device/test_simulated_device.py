"""The simulated GPU keeps CUDA's rules, and leaves the CPU's side of the process as it was."""

import copy
import ctypes
import io
import os

import pytest
import torch
from support.models import Toy, same_bits, seeded
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.device


def test_operators_give_the_bits_of_the_cpu(simulated):
    def work(x):
        heads = x.view(1, 2, 4, 8)
        rows = x.clone()
        rows[[0, 2]] = 1
        return [
            functional.scaled_dot_product_attention(heads, heads, heads, x[:4, :4] > -1),
            functional.scaled_dot_product_attention(x, x, x),
            functional.layer_norm(x.t(), [8]) @ rows + 0.1,
            functional.conv2d(heads, x.view(2, 2, 4, 4)),
            torch.add(x, 2, out=x.new_empty(0)),
            torch.view_as_real(torch.view_as_complex(x.view(-1, 2)).conj() * 2),
            (x.view(torch.int64) % 7).sum(1),
            torch.cat(x.sort().values.unsafe_chunk(2), 1).bfloat16(),
            torch.arange(5, device=x.device) // 2,
        ]

    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            for ours, expected in zip(work(x.to(simulated.device)), work(x), strict=True):
                assert ours.device == simulated.device and same_bits(ours.cpu(), expected)


def test_mixing_raises_but_for_scalars_and_indices(simulated):
    host = torch.ones(3, 3)
    x = host.to(simulated.device)
    assert (x * torch.tensor(2.0))[torch.tensor([1])].tolist() == [[2, 2, 2]]
    for mix in (
        lambda: x + host,
        lambda: functional.linear(x, host),
        lambda: torch.cat([x, host]),
        lambda: host[x.long()],
        lambda: functional.embedding(host.long(), x),
        lambda: torch.tensor(1.0).add_(x.sum()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()


def test_waits_are_counted_and_spoil_a_capture(simulated):
    x = torch.ones(4, device=simulated.device)
    (x + 1).sum(), torch.ones(4).to(x.device, non_blocking=True)
    assert not simulated.waits
    waits = [x[0].item, x.cpu, x.tolist, x.nonzero, x.unique, lambda: x[x > 0]]
    for count, wait in enumerate([*waits, simulated.synchronize], 1):
        wait()
        assert simulated.waits.total() == count
    simulated.capturing = True
    with pytest.raises(RuntimeError, match="capturing"):
        x.cpu()


def test_memory_is_counted_while_its_storage_lives(simulated):
    simulated.memory, simulated.fraction = 2000, 0.5
    x = simulated.allocate(400)
    y = x + 1
    assert (simulated.allocated, simulated.free_memory()) == (800, 200)
    for allocate in (y.clone, y.neg):
        with pytest.raises(torch.OutOfMemoryError):
            allocate()
    part = x.new_empty(0).set_(x.untyped_storage()[100:104])
    assert part.data_ptr() == x.data_ptr() + 100
    del x, y, allocate
    ctypes.memset(part.data_ptr(), 7, 4)
    assert part.tolist() == [7] * 4 and simulated.allocated == 400
    del part
    assert (simulated.allocated, simulated.peak) == (0, 800)


def test_a_convolution_with_no_room_takes_another_engine(simulated):
    layer = seeded(lambda: nn.Conv2d(16, 16, 3, padding=1)).to(simulated.device)
    x = torch.randn(1, 16, 16, 16).to(simulated.device)
    expected = layer(x)
    assert simulated.other_engines == 0
    simulated.leave_free(2 * x.nbytes)
    other = layer(x).cpu()
    assert simulated.other_engines == 1 and not same_bits(other, expected.cpu())
    torch.testing.assert_close(other, expected.cpu())


def test_modules_move_train_copy_and_compile(simulated):
    reference, model = (seeded(lambda: Toy(8, 2)) for _ in range(2))
    weight, x = model.blocks[0].weight, torch.randn(3, 8)
    assert model.to(simulated.device).blocks[0].weight is weight and not weight.is_cpu
    reference(x).sum().backward()
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    twins = [copy.deepcopy(model), torch.load(file, weights_only=False)]
    twins += [torch.compile(copy.deepcopy(model), backend=each) for each in ("eager", "aot_eager")]
    for each in (model, *twins):
        each(x.to(simulated.device)).sum().backward()
        assert same_bits(next(each.parameters()).grad.cpu(), reference.blocks[0].weight.grad)
    with torch.autocast(simulated.device.type, torch.bfloat16):
        assert model(x.to(simulated.device)).dtype == torch.bfloat16
    version = weight._version
    weight.detach()[0].zero_()
    assert weight._version == version + 1
    assert model.cpu().blocks[0].weight is weight and weight.is_cpu and not weight[0].any()


def test_the_cpu_side_is_unharmed(simulated):
    assert torch.accelerator.is_available() == torch.cuda.is_available()
    assert torch.accelerator.current_accelerator() != torch.device(simulated.device.type)
    if not torch.cuda.is_available():
        with pytest.warns(UserWarning, match="no accelerator"):
            (batch,) = torch.utils.data.DataLoader([1.0], pin_memory=True)
        assert not batch.is_pinned()
    x = torch.ones(2, requires_grad=True)
    with torch.autograd.set_multithreading_enabled(True):
        x.sum().backward()
        if not (child := os.fork()):
            try:
                x.sum().backward()
            finally:
                os._exit(x.grad.tolist() != [2, 2])
    assert os.waitpid(child, 0)[1] == 0
