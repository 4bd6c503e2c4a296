"""Writes a transformers model as llama.cpp's converter would name and shape its tensors."""

import gguf
import torch
from support.quantised import gguf_blocks, write_gguf


def _settings(architecture, config, writer):
    writer.add_name(architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_token_list([str(token) for token in range(config.vocab_size)])
    if architecture == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(10000.0)
    heads = config.num_key_value_heads
    if architecture == "llama":
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    if architecture == "lfm2":
        heads = [0 if kind == "conv" else heads for kind in config.layer_types]
        writer.add_shortconv_l_cache(config.conv_L_cache)
    writer.add_head_count_kv(heads)
    if architecture == "qwen3moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)


def llama_cpp_names(architecture, layers):
    (kind,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, layers)
    return lambda name: names.get_name(name, try_suffixes=(".weight", ".bias"))


def _stored(architecture, model):
    config = model.config
    names = llama_cpp_names(architecture, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if name.endswith("gate_up_proj"):
            for role, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight", half
            continue
        name = name.replace("experts.down_proj", "experts.down_proj.weight")
        name = names(name)
        if architecture == "gpt2" and name.startswith("blk") and tensor.dim() == 2:
            tensor = tensor.T
        if architecture in ("llama", "granite") and ("attn_q" in name or "attn_k" in name):
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        if architecture == "gemma" and name.endswith("norm.weight"):
            tensor = tensor + 1
        yield name, tensor.squeeze(1) if "shortconv.conv" in name else tensor


@torch.no_grad()
def write_model(
    path, architecture, model, kind, extra=None, prepare=lambda writer: None, **options
):
    tensors = dict(extra or {})
    for name, tensor in _stored(architecture, model):
        tensor = tensor.detach().contiguous()
        quantised = kind and tensor.dim() > 1 and tensor.shape[-1] % 32 == 0
        tensors[name] = (kind, gguf_blocks(kind, tensor)) if quantised else tensor.numpy()

    def settings(writer):
        _settings(architecture, model.config, writer)
        prepare(writer)

    return write_gguf(path, tensors, architecture, settings, **options)
