"""Writes a mixture of experts for each tool: `python -m bench.experts_files NAME FOLDER`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from huggingface_hub import snapshot_download

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QWEN = {
    "vocab_size": 2048,
    "hidden_size": 512,
    "moe_intermediate_size": 384,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
_BF16 = gguf.GGMLQuantizationType.BF16


def _tensors(model: Any, is_granite: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """With llama.cpp's names, and its order of a Granite head's rows."""
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if name.endswith("gate_up_proj"):
            yield f"{block}.ffn_gate_exps.weight", tensor.chunk(2, 1)[0]
            yield f"{block}.ffn_up_exps.weight", tensor.chunk(2, 1)[1]
        elif name.endswith("down_proj"):
            yield f"{block}.ffn_down_exps.weight", tensor
        elif name.endswith(("router.weight", "gate.weight")):
            yield f"{block}.ffn_gate_inp.weight", tensor.float()
        else:
            if is_granite and name.endswith(("q_proj.weight", "k_proj.weight")):
                half = config.hidden_size // config.num_attention_heads // 2
                tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
            name = str(names.get_name(name, try_suffixes=(".weight",)))
            yield name, tensor if tensor.dim() > 1 else tensor.float()


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Random weights get one token for each byte, as the worker gives them."""
    if (folder / "tokenizer.json").exists():
        found = json.loads((folder / "tokenizer.json").read_text())
        ids = found["model"]["vocab"] | {
            each["content"]: each["id"] for each in found["added_tokens"]
        }
        tokens = sorted(ids, key=ids.__getitem__)
        merges = [
            each if isinstance(each, str) else " ".join(each) for each in found["model"]["merges"]
        ]
    else:
        tokens, merges = list(map(gguf.vocab.bytes_to_unicode().get, range(256))), ["~ ~"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens + [f"[{number}]" for number in range(len(tokens), size)])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)


@torch.no_grad()
def _write_gguf(folder: Path, is_granite: bool) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    config = model.config
    writer = gguf.GGUFWriter(
        folder.with_suffix(".gguf"), "granitemoe" if is_granite else "qwen3moe"
    )
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    if is_granite:
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    else:
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    _add_vocabulary(writer, folder, config.vocab_size)
    for name, tensor in _tensors(model, is_granite):
        if tensor.dtype == torch.bfloat16:
            writer.add_tensor(name, tensor.contiguous().view(torch.uint8).numpy(), raw_dtype=_BF16)
        else:
            writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(name: str, folder: Path) -> None:
    if name == "granite":
        snapshot_download(GRANITE, local_dir=folder)
    else:
        torch.manual_seed(0)
        config = transformers.Qwen3MoeConfig(**QWEN)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
    _write_gguf(folder, name == "granite")
    (folder / "written").touch()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
