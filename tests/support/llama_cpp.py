"""GGUF files that llama.cpp's tools wrote from a seeded model. `make gguf-files` renews them."""

import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

FOLDER = Path(__file__).parents[1] / "data/gguf"
WHOLE = FOLDER / "every-type.gguf"
PARTS = [FOLDER / f"split-{n:05}-of-00004.gguf" for n in (1, 2, 3, 4)]
LAYERS = 5


def blocks_of(kind):
    """All of the file's blocks of one type, one a row."""
    kind = gguf.GGMLQuantizationType[kind]
    tensors = [each for each in gguf.GGUFReader(WHOLE).tensors if each.tensor_type == kind]
    size = gguf.GGML_QUANT_SIZES[kind][1]
    return np.concatenate([each.data.reshape(-1, size) for each in tensors])


def _write_importance(path, tensors):
    """The smallest types need to know how much each column matters."""
    from support.quantised import write_gguf

    def describe(writer):
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["seeded"])
        writer.add_uint32("imatrix.chunk_count", 1)
        writer.add_uint32("imatrix.chunk_size", 1)

    random, entries = np.random.default_rng(0), {}
    for tensor in tensors:
        sums = random.uniform(0.5, 2, (1, int(tensor.shape[0]))).astype(np.float32)
        entries[f"{tensor.name}.in_sum2"] = sums
        entries[f"{tensor.name}.counts"] = np.ones((1, 1), np.float32)
    write_gguf(path, entries, "llama", describe)


def renew(tools, scratch):
    import transformers
    from support.gguf_models import write_model
    from support.models import seeded
    from support.quantised import GGUF_TYPES

    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 1, "head_dim": 32}
    config = transformers.LlamaConfig(**sizes, vocab_size=16, num_hidden_layers=LAYERS)
    model = seeded(lambda: transformers.LlamaForCausalLM(config))
    plain = write_model(scratch / "plain.gguf", "llama", model, None)
    tensors = [each for each in gguf.GGUFReader(plain).tensors if len(each.shape) == 2]
    _write_importance(scratch / "importance.gguf", tensors)
    wide = [each.name for each in tensors if each.name.startswith("blk") and each.shape[0] == 256]
    command = [tools / "llama-quantize", "--imatrix", "importance.gguf"]
    command += ["--token-embedding-type", "F16", "--output-tensor-type", "BF16"]
    for name, kind in zip(wide, GGUF_TYPES, strict=False):
        command += ["--tensor-type", f"{name}={kind}"]
    FOLDER.mkdir(exist_ok=True)
    subprocess.run([*command, plain, WHOLE, "Q4_0", "1"], check=True, cwd=scratch)
    command = [tools / "llama-gguf-split", "--no-tensor-first-split", "--split-max-tensors", "16"]
    subprocess.run([*command, WHOLE, FOLDER / "split"], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        renew(Path(sys.argv[1]).absolute(), Path(folder))
