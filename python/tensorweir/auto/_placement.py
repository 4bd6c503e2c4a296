"""Keeps loaded models without a plan until the program shows where it wants them.

A plan made at `from_pretrained` would know neither the device nor the other components: it could
fill RAM with a model that is meant for the GPU, or with the text encoder before the denoiser came.
"""

import contextlib
import dataclasses
import gc
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.nn import Module

from tensorweir._messages import say
from tensorweir._options import Options
from tensorweir._runtime import bind, compile, cuda, forms
from tensorweir._runtime.forms import users_in
from tensorweir._upstream import objects, private
from tensorweir._weights import deferred, ordinary, subclasses
from tensorweir._weights.deferred import Deferred, is_unmade
from tensorweir._weights.members import members_of, streamed_in
from tensorweir._weights.running import new_lock
from tensorweir._weights.tensor import StreamedTensor
from tensorweir.auto import _scale

_uncompiled: Any = private.disable_compiler  # which imports the compiler only at a call
_lock = new_lock()
_waiting: MutableMapping[Module, None] = weakref.WeakKeyDictionary()  # in the order of loading
_placed: MutableMapping[Module, Options] = weakref.WeakKeyDictionary()

_searching: list[Any] = []  # the hook on all modules, while some model may be unknown to us


def wait(model: Module) -> None:
    """Has the model planned for the CPU at its first call, unless it is placed before."""
    with _lock:
        if model in _waiting or all(tensor._weight.engine for tensor in streamed_in(model)):
            return
        bind.install_features()
        compile.before_lending = _at_first_call
        # Calls such as `encode` and `text_encoder.model(...)` pass the root by.
        for module in model.modules():
            _waiting.pop(module, None)
            if not (isinstance(module, torch.jit.ScriptModule) or _hooks_in(module)):
                module.register_forward_pre_hook(_at_first_call, prepend=True)
        _waiting[model] = None
        # A `tp_plan`, or a default device, has the framework choose a GPU while it loads.
        if _gpu_of(model) and not _is_unfilled(model):
            place({"": model}, "Loading onto the GPU", Options.take({"device": _gpu_of(model)}))


def _gpu_of(model: Module) -> torch.device | None:
    return next((each.device for each in streamed_in(model) if not is_host(each.device)), None)


def _is_unfilled(model: Module) -> bool:
    """True if the program may be about to load more of its weights."""
    return any(is_unmade(each.tensor) or each.tensor.is_meta for each in members_of(model))


def _wait_for_parts(module: Module) -> None:
    """The largest parts that have no plan at all."""
    if any(tensor._weight.engine for tensor in streamed_in(module)):
        for child in module.children():
            _wait_for_parts(child)
    else:
        wait(module)


def wait_if_filled(model: Module) -> None:
    with _lock:
        if not _is_unfilled(model) and not is_waiting(model):
            _wait_for_parts(model)
        if model in _waiting and not deferred.is_any_unmade():
            _end_search()


def expect_weights() -> None:
    """The program has streamed tensors, and may put them in any module, by any means."""
    with _lock:
        if not _searching:
            bind.install_features()
            subclasses.install()
            _searching.append(torch.nn.modules.module.register_module_forward_pre_hook(_search))


def _end_search() -> None:
    while _searching:
        _searching.pop().remove()


def is_building() -> bool:
    """A constructor may try its layers out, and reading a parametrised weight calls a module."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if frame.f_globals.get("__name__") == torch.nn.utils.parametrize.__name__:
            return True
        is_constructor = code.co_name == "__init__" and code.co_argcount
        if is_constructor and isinstance(frame.f_locals.get(code.co_varnames[0]), Module):
            return True
        frame = frame.f_back
    return False


@_uncompiled
def _search(called: Module, _inputs: Any) -> None:
    """Runs once, before the next call of any module."""
    if is_building():
        return
    with _lock:
        _end_search()
        found = [each for each in gc.get_objects() if issubclass(type(each), Module)]
        modules = {id(each): each for each in (called, *found) if objects.is_initialised(each)}
        parts = {id(part) for each in modules.values() for part in each.children()}
        for key, module in modules.items():
            if key not in parts and not objects.is_compiled_module(module):
                _wait_for_parts(module)
            elif key not in parts:
                _wait_for_parts(objects.uncompiled(module))
        del found, modules
        _at_first_call(called)


@_uncompiled
def _at_first_call(module: Module, _inputs: Any = None) -> None:
    with _lock:
        # Under vmap or grad, the module's tensors are the transform's own.
        if is_waiting(module) and not private.is_transforming():
            ordinary.take_back()
            if len(_waiting) > 1:
                gc.collect()  # or a model that the program has dropped could be read
            ready = [
                each
                for each in _waiting
                if any(part is module for part in each.modules()) or not _is_unfilled(each)
            ]
            # `module` itself is for a copy of a waiting model, which has its hooks.
            modules = _named([*ready, module])
            streamed = {}
            for name, each in modules.items():
                _make_unloaded(each)
                if gpu := _gpu_of(each):
                    place({name: each}, "Loading onto the GPU", Options.take({"device": gpu}))
                elif users_in([each]):
                    streamed[name] = each
            with _planning(modules.values()):
                bind.bind(SimpleNamespace(components=streamed), Options.take({"device": "cpu"}))


def plan_now(module: Module) -> None:
    """Before a tracer runs the module, which would record the planning."""
    if _searching:
        _search(module, ())
    _at_first_call(module)


def withdraw(model: Module, cause: str) -> None:
    """Makes ordinary tensors of the weights that have no plan, and ends the model's wait."""
    with _lock, _planning([model]):
        _make_attributes(model)
        users = {each: group for each, group in users_in([model]).items() if not each.engine}
        sizes = {each.name: each.bytes for each in users}
        _scale.report(type(model).__name__, sizes, cause, "Run the model itself to stream it")
        for weight, group in users.items():
            forms.make_plain(group, weight.read())


def _make_attributes(model: Module) -> None:
    """A constructor may keep a random tensor that is neither a parameter nor a buffer."""
    for module in model.modules():
        for each in vars(module).values():
            if type(each) is StreamedTensor and is_unmade(each):
                forms.make_plain([each], each._weight.hold())


def _make_unloaded(model: Module) -> None:
    """Makes ordinary tensors of the weights that no checkpoint has replaced."""
    tensors = {each.name: each.tensor for each in members_of(model)}
    _scale.report(
        type(model).__name__,
        {name: each.nbytes for name, each in tensors.items() if is_unmade(each)},
        "no checkpoint has replaced their first values",
        "They take memory, and then spill files. If that is not meant, check the names that "
        "load_state_dict returns as missing",
    )
    users = {each: group for each, group in users_in([model]).items() if isinstance(each, Deferred)}
    for weight in users:  # all first, while the earlier ones can still move to a spill file
        weight.hold()
    for weight, group in users.items():
        forms.make_plain(group, weight.hold())
    _make_attributes(model)


def _hooks_in(module: Module) -> list[int]:
    return [
        key for key, hook in private.forward_pre_hooks(module).items() if hook is _at_first_call
    ]


def _named(modules: Iterable[Module], known: Mapping[str, Module] = {}) -> dict[str, Module]:
    """Adds modules to those that have a name, unless they are parts of earlier ones."""
    named = {name or type(module).__name__: module for name, module in known.items()}
    seen = {part for module in named.values() for part in module.modules()}
    for module in modules:
        if module not in seen:
            seen.update(module.modules())
            name = type(module).__name__
            named[f"{name}{len(named)}" if name in named else name] = module
    return named


def is_waiting(model: Module) -> bool:
    return any(map(_hooks_in, model.modules()))


def is_host(device: torch.device) -> bool:
    return device.type == "cpu" and not cuda.Cuda.serves(device)


def can_place(model: Module, options: Options) -> bool:
    """Ordinary tensors have left their checkpoint behind, so no new plan can stream them."""
    loaded = (not isinstance(each, Deferred) for each in users_in([model]))
    return _placed.get(model) == options or any(loaded)


def note_move(model: Module, device: torch.device) -> None:
    """Forgets a plan that `.to` is about to leave."""
    if model in _placed and is_host(device) != is_host(_placed[model].device):
        del _placed[model]


def place(modules: Mapping[str, Module], call: str, options: Options) -> list[Module]:
    """Makes one plan in place of `call`. Returns the modules that it cannot take."""
    with _lock:
        ordinary.take_back()
        others = [each for each in modules.values() if not can_place(each, options)]
        for module in others:
            _make_unloaded(module)
        moving = {
            name: module
            for name, module in modules.items()
            if module not in others and _placed.get(module) != options
        }
        if moving:
            kept = ", with no resident blocks" if options.resident == 0 else ""
            say(f"{call} is replaced by a plan for {options.device}{kept}")
            _place(moving, options)
            _placed.update(dict.fromkeys(moving.values(), options))
        return others


def _as_loaded(modules: Mapping[str, Module], options: Options) -> Options:
    """Keeps the options that `load` or `attach` was given, but for the placement."""
    unplaced = [each for each in modules.values() if each not in _placed]
    given = next((each.engine.options for each in users_in(unplaced) if each.engine), None)
    if given is None:
        return options
    budgets = [each.device_budget for each in (given, options) if each.device_budget is not None]
    return dataclasses.replace(
        given,
        device=options.device,
        device_budget=min(budgets, default=None),
        host_budget=options.host_budget or given.host_budget,
        resident=options.resident,
    )


def _place(modules: Mapping[str, Module], options: Options) -> None:
    default = dataclasses.replace(Options.take({"device": "cpu"}), resident=options.resident)
    if options == default and all(map(is_waiting, modules.values())):
        return  # the first call makes this plan, with all that has been loaded by then
    # Components that are placed one by one share their budgets, as a pipeline's do.
    earlier = [
        each for each, theirs in _placed.items() if theirs == options and any(_is_on(each, options))
    ]
    group = SimpleNamespace(components=_named(earlier, modules))
    with _planning(group.components.values()):
        waits = is_host(options.device) and all(map(is_waiting, modules.values()))
        bind.bind(group, _as_loaded(modules, options), again=not waits)


def _is_on(model: Module, options: Options) -> Iterator[bool]:
    return (each.options.device == options.device for each in users_in([model]))


@contextlib.contextmanager
def _planning(roots: Iterable[Module]) -> Iterator[None]:
    """Ends the models' wait, once the block has planned them."""
    with torch.inference_mode(False):
        yield
    for module in (module for root in roots for module in root.modules()):
        _waiting.pop(module, None)
        for key in _hooks_in(module):
            del private.forward_pre_hooks(module)[key]
