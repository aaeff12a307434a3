"""Tiny, seeded, unmodified transformers models, with weights at which mistakes show."""

from itertools import cycle, islice

import tokenizers
import torch
import transformers

VOCABULARY = 97
WINDOW = 8  # DeepSeek's sliding window, and how many keys an indexer of HY or GLM keeps


def deepseek_v4(depth=3, m=4, h=32, *, seed=0, dtype=torch.float32, **overrides):
    """A DeepSeek V4. From depth 3 it has all three attention types and both MoE types."""
    attention = ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]
    settings = _common(depth, m, h) | {
        "layer_types": _repeat(attention, depth),
        "mlp_layer_types": _repeat(["hash_moe", "moe"], depth),
        "compress_rates": dict(zip(attention, [4, 6], strict=False)),
        "sliding_window": WINDOW,
        "head_dim": 16,
        "partial_rotary_factor": 0.25,
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_topk": 3,
    }
    config = transformers.DeepseekV4Config(**settings | overrides)
    return _build(transformers.DeepseekV4ForCausalLM, config, seed, dtype)


def hy_v4(depth=2, m=4, h=32, *, seed=0, dtype=torch.float32, **overrides):
    """An HY V4. From depth 2 it has dense and sparse MLPs, and own and shared indexers."""
    settings = _latent_attention(depth, m, h) | {
        "qk_rope_head_dim": 4,
        "indexer_types": _repeat(["full", "shared"], depth),
    }
    config = transformers.HYV4Config(**settings | overrides)
    return _build(transformers.HYV4ForCausalLM, config, seed, dtype)


def glm5_next(depth=2, m=4, h=32, *, seed=0, dtype=torch.float32, **overrides):
    """A GLM-5.3. From depth 2 it has linear (in chunks of 64 tokens) and indexed attention."""
    settings = _latent_attention(depth, m, h) | {
        "layer_types": _repeat(["linear_attention", "indexed_attention"], depth),
        "linear_head_dim": 8,
        "linear_num_heads": 2,
        "index_kpool": 4,
    }
    vision = {
        "depth": 1,
        "hidden_size": 8,
        "num_heads": 2,
        "patch_size": 2,
        "intermediate_size": 8,
        "projection_intermediate_size": 8,
        "out_hidden_size": h,
    }
    config = transformers.Glm5NextConfig(text_config=settings | overrides, vision_config=vision)
    return _build(transformers.Glm5NextForConditionalGeneration, config, seed, dtype)


def qwen4(depth=2, m=4, h=32, *, seed=0, dtype=torch.float32, **overrides):
    """A Qwen4, whose residual is not mHC. From depth 2 it has linear and indexed attention."""
    settings = {
        "num_hidden_layers": depth,
        "layer_types": _repeat(["linear_attention", "indexed_attention"], depth),
        "hc_count": m,
        "hc_lowrank": 8,
        "hidden_size": h,
        "vocab_size": VOCABULARY,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "indexer_n_heads": 24,
        "indexer_head_dim": 24,
        "indexer_budget": WINDOW,
    }
    config = transformers.Qwen4TextConfig(**settings | overrides)
    return _build(transformers.Qwen4ForCausalLM, config, seed, dtype)


def decoder(kind="llama", depth=2, h=32, *, seed=0, dtype=torch.float32, **overrides):
    """A causal language model of this `model_type`, with no mHC and a plain cache."""
    settings = {
        "num_hidden_layers": depth,
        "hidden_size": h,
        "vocab_size": VOCABULARY,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(kind, **settings | overrides)
    return _build(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, seed, dtype)


FAMILIES = {"deepseek_v4": deepseek_v4, "hy_v4": hy_v4, "glm5_next": glm5_next}


def tokens(batch, length, *, seed=0, padding=None):
    """`input_ids` and `attention_mask`. Padding, "left" or "right", grows from row to row."""
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(VOCABULARY, (batch, length), generator=generator)
    mask = torch.ones_like(input_ids)
    if padding:
        for row in range(batch):
            mask[row, : row * length // (batch + 1)] = 0
    return input_ids, mask.flip(1) if padding == "right" else mask


def save_tokenizer(folder, words=VOCABULARY, template=None):
    """Save a tokenizer that reads "w5 w7" as the ids 5 and 7."""
    vocabulary = tokenizers.models.WordLevel({f"w{i}": i for i in range(words)}, "w0")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


def _repeat(pattern, depth):
    return list(islice(cycle(pattern), depth))


def _common(depth, m, h):
    return {
        "num_hidden_layers": depth,
        "hc_mult": m,
        "hidden_size": h,
        "vocab_size": VOCABULARY,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
        "num_attention_heads": 2,
        "q_lora_rank": 16,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        # With few heads many scores are exactly 0, and runtimes break such ties differently.
        "index_n_heads": 24,
        "index_head_dim": 8,
    }


def _latent_attention(depth, m, h):
    return _common(depth, m, h) | {
        "mlp_layer_types": _repeat(["dense", "sparse"], depth),
        "intermediate_size": 24,
        "num_key_value_heads": 2,
        "kv_lora_rank": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "index_topk": WINDOW,
    }


def _build(architecture, config, seed, dtype):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = architecture(config)
        for name, tensor in model.state_dict().items():
            tensor.copy_(draw(name, tensor, config.get_text_config()))
    if dtype is not torch.float32:  # as from a folder: some parameters stay in fp32
        model = architecture.from_pretrained(
            None, config=config, state_dict=model.state_dict(), dtype=dtype
        )
    return model.eval()


def draw(name, tensor, config):
    """Random values for the weight `name`, of the size that a trained one has."""
    leaf = name.rpartition(".")[2].removeprefix("hc_")
    if leaf == "tid2eid":
        return torch.rand(len(tensor), config.n_routed_experts).argsort()[:, : tensor.shape[1]]
    noise = torch.randn(tensor.shape)
    if leaf == "fn":  # gate logits of deviation 3
        return noise * 3 / tensor.shape[-1] ** 0.5
    if leaf == "scale" or ("norm" in name and leaf == "weight"):
        return 1 + noise / 4
    if leaf == "base" or "embed_tokens" in name:
        return noise
    return noise / 4 if tensor.ndim == 1 else noise / tensor.shape[-1] ** 0.5
