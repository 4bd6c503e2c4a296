"""PyTorch's operator database, run on streamed weights and on plain tensors.

python -m support.operators [NAME...]      all operators, or those named
python -m support.operators --sample       a few, with a few inputs each
"""

import contextlib
import itertools
import random
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file
from support.models import STREAMED, is_streamed
from torch.utils._pytree import tree_flatten, tree_map

from tensorweir._loading.checkpoint import tensors_in
from tensorweir._options import Options
from tensorweir._runtime.bind import install_features
from tensorweir._runtime.engine import Engine
from tensorweir._weights import edit
from tensorweir._weights.tensor import StreamedTensor

DTYPES = (torch.float32, torch.int64, torch.complex64)  # the first that an operator takes
MODES = (torch.no_grad, torch.inference_mode, torch.enable_grad)
# Their results are whatever the memory held.
UNINITIALISED = ("empty", "new_empty")
# For any tensor subclass, PyTorch takes their gradients by a formula that rounds differently, and
# gives fewer NaNs for operands that hold some.
OTHER_GRADIENTS = ("prod", "masked.prod")
# Each needs something of its own from the dispatch, so the sample has them all.
SPECIAL = [
    *("addbmm", "fft.hfft2", "lu", "matmul", "native_batch_norm", "nn.functional.instance_norm"),
    *("linalg.eigvalsh", "linalg.lstsq", "linalg.matrix_rank", "linalg.svdvals"),
    *("resize_", "sparse.mm.reduce", "t", "tensor_split"),
]


def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if not op.name.startswith(UNINITIALISED)}


def _is_dense(value):
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.numel() > 0
        and value.dtype != torch.complex128
        and not (value.is_conj() or value.is_neg())
    )


def _flat(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _twins(calls, path):
    """The calls' arguments on plain copies of their storages, and on streamed ones."""
    keys, flats = {}, {}
    for index, call in enumerate(calls):
        for tensor in filter(_is_dense, tree_flatten(call)[0]):
            key = keys.setdefault((index, tensor.untyped_storage()), f"w{len(keys)}")
            flats[key] = _flat(tensor.detach()).clone()
    save_file(flats, path)
    # `attach` would make plain tensors of the smallest.
    engine = Engine(Options.take(dict(STREAMED)))
    streamed = tensors_in(path, engine.options)
    for tensor in streamed.values():
        tensor._weight.align()
        engine.add(tensor._weight)

    def rebuilt(index, source):
        def view(value):
            if not _is_dense(value):
                return value.detach().clone() if isinstance(value, torch.Tensor) else value
            flat = source[keys[index, value.untyped_storage()]].data
            return flat.as_strided(value.shape, value.stride(), value.storage_offset())

        return tree_map(view, calls[index])

    return [(rebuilt(index, flats), rebuilt(index, streamed)) for index in range(len(calls))]


def _values(tensor):
    """Not through the window, where a write that will be lost may still show."""
    if isinstance(tensor, StreamedTensor):
        return edit.read(tensor)
    with torch.inference_mode():
        return tensor.detach().to_dense().resolve_conj().resolve_neg()


def _differ(ours, theirs, exact=True):
    tolerances = {"rtol": 0, "atol": 0} if exact else {}
    ours, theirs = tree_flatten(ours)[0], tree_flatten(theirs)[0]
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(b, torch.Tensor):
            try:
                torch.testing.assert_close(_values(a), _values(b), equal_nan=True, **tolerances)
            except AssertionError as error:
                return " ".join(str(error).split())[:160]
        elif repr(a) != repr(b):
            return f"{a!r} for {b!r}"
    return None


def _shares(result, arguments):
    def owners(tree):
        dense = filter(_is_dense, tree_flatten(tree)[0])
        return [each._weight if is_streamed(each) else each.untyped_storage() for each in dense]

    inputs = owners(arguments)
    return [owner in inputs for owner in owners(result)]


def _run(function, call, mode):
    leaves = [each for each in tree_flatten(call)[0] if _is_dense(each)]
    leaves = [each for each in leaves if each.is_floating_point()] * (mode is torch.enable_grad)
    for leaf in leaves:
        leaf.requires_grad_()
    torch.manual_seed(0)
    with mode():
        result = function(*call[0], **call[1])
        tensors = [each for each in tree_flatten(result)[0] if _is_dense(each)]
        losses = [each.abs().sum() for each in tensors if each.requires_grad and leaves]
        gradients = torch.autograd.grad(losses, leaves, allow_unused=True) if losses else ()
    return result, gradients


def _fault(op, function, plain, streamed, mode):
    try:
        expected = _run(function, plain, mode)
    except Exception:
        return None
    try:
        actual = _run(function, streamed, mode)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:200]
    if difference := _differ(actual[0], expected[0]):
        return f"the result differs: {difference}"
    exact, gradients = op.full_name not in OTHER_GRADIENTS, actual[1]
    if not exact:
        pairs = zip(gradients, expected[1], strict=True)
        gradients = [ours.where(~theirs.isnan(), theirs) for ours, theirs in pairs]
    if difference := _differ(gradients, expected[1], exact):
        return f"the gradients differ: {difference}"
    if difference := _differ(streamed, plain):
        return f"the arguments differ afterwards: {difference}"
    if _shares(actual[0], streamed) != _shares(expected[0], plain):
        return "the result shares other memory"
    return None


def _with_out(op, calls, make):
    for args, kwargs in calls:
        with contextlib.suppress(Exception):
            out = tree_map(make, op.op(*tree_map(_copy, args), **tree_map(_copy, kwargs)))
            yield args, kwargs | {"out": tuple(out) if isinstance(out, tuple) else out}


def _copy(value):
    return value.clone() if isinstance(value, torch.Tensor) else value


def _is_repeatable(sample):
    """With this driver, lstsq's results on plain tensors differ from call to call."""
    return sample.kwargs.get("driver", "") not in ("gelsy", None)


def faults(op, folder, samples=None):
    """Yields a line for each way of calling the operator in which streamed weights differ."""
    dtype = next((each for each in DTYPES if each in op.supported_dtypes("cpu")), None)
    if dtype is None:
        return
    install_features()
    torch.manual_seed(0)
    inputs = itertools.islice(filter(_is_repeatable, op.sample_inputs("cpu", dtype)), samples)
    calls = [((each.input, *each.args), dict(each.kwargs)) for each in inputs]
    forms = {"function": (op.op, calls, MODES)}
    if op.inplace_variant:
        forms["in place"] = op.inplace_variant, calls, MODES[:2]
    if op.supports_out:
        outs = {
            "out": torch.ones_like,
            "empty out": lambda result: result.new_ones(0),
            "small out": lambda result: result.new_ones(1),
        }
        for form, make in outs.items():
            forms[form] = op.op, list(_with_out(op, calls, make)), MODES[:2]
    for form, (function, calls, modes) in forms.items():
        for mode in modes:
            path = Path(folder, "weights.safetensors")
            found = (_fault(op, function, *pair, mode) for pair in _twins(calls, path))
            if fault := next(filter(None, found), None):
                yield f"{op.full_name}, {form}, {mode.__name__}: {fault}"


def main(names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    operators, count, samples = database(), 0, None
    if names == ["--sample"]:
        names, samples = SPECIAL + random.Random(0).sample(sorted(operators), 20), 4
    with tempfile.TemporaryDirectory() as folder:
        for name in names or operators:
            for line in faults(operators[name], folder, samples):
                print(line, flush=True)
                count += 1
    print(f"{len(names or operators)} operators, {count} faults")
    return bool(count)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
