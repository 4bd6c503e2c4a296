"""A private name that has gone is reported when it is needed, and harms nothing else."""

import subprocess
import sys

import pytest
import transformers.modeling_utils
from support.architectures import ARCHITECTURES
from support.messages import warnings_logged
from support.models import STREAMED, seeded

import tensorweir
from tensorweir._upstream import lookup, patches, private


def test_every_name_and_target_is_there():
    tables = patches.LASTING, patches.LOADING, patches.AUTO
    targets = [target for table in tables for each in table.values() for target in each]
    for target in (*private.NAMES.values(), *targets):
        assert lookup.package_of(target) in lookup.TESTED
        assert target.startswith("triton") or lookup.find(target) is not None


def test_a_loader_that_lacks_a_target_is_refused(tmp_path, monkeypatch):
    seeded(ARCHITECTURES["llama"].build).save_pretrained(tmp_path)
    monkeypatch.delattr(transformers.modeling_utils, "get_hf_quantizer")
    with pytest.raises(tensorweir.Error, match=r"modeling_utils\.get_hf_quantizer.*5\.0 or 5\.27"):
        tensorweir.load(tmp_path, **STREAMED)


def test_the_import_needs_no_private_name():
    code = (
        "import torch, torch._weights_only_unpickler as module\n"
        "del module.Unpickler, torch._C._swap_tensor_impl\n"
        "import tensorweir\n"
        "from tensorweir._upstream import private\n"
        "assert not vars(private).keys() & (private.NAMES | private.ATTRIBUTES)\n"
        "private.swap_impl"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "has no torch._C._swap_tensor_impl, which tensorweir" in result.stderr


def test_a_patch_that_only_saves_memory_warns(monkeypatch):
    monkeypatch.setitem(patches.LASTING, "shard", ["torch.distributed.tensor:Shard._gone"])
    with warnings_logged(r"has no .*Shard\._gone.* Until then, it is slow"):
        patches.install("shard", None, otherwise="it is slow")
