"""Tiny language models with random weights, of each family in transformers that the tests convert."""

import torch
import transformers

_TOKENS = {"vocab_size": 61, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PLAIN = _TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
_HYBRID = _PLAIN | {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_SCAN = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4}
_DELTA = _HYBRID | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}

FAMILIES = {
    "mamba": _PLAIN,
    "mamba2": _PLAIN | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 4},
    "lfm2": _HYBRID | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS,
    "falcon_mamba": _PLAIN,
    "falcon_h1": _HYBRID | _SCAN | {"mamba_d_ssm": 64},
    "bamba": _HYBRID | _SCAN | {"attn_layer_indices": [1]},
    "jamba": _HYBRID | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "granitemoehybrid": _HYBRID
    | _SCAN
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 2, "shared_intermediate_size": 8},
    "zamba": _HYBRID | {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 2},
    "zamba2": _HYBRID
    | {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 2, "mamba_d_state": 4, "chunk_size": 4},
    "nemotron_h": _HYBRID
    | {"layers_block_type": ["mamba", "attention"], "head_dim": 8, "n_groups": 1, "chunk_size": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 4},
    # It calls its Conv1d, as any other model does.
    "recurrent_gemma": _HYBRID | {"num_hidden_layers": 3, "lru_width": 32},
}


def build(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):  # some families start with biases of zero
            for parameter in module.parameters():
                torch.nn.init.normal_(parameter, std=0.5)
    return model


def tokens(model, batch=2, length=11):
    return torch.randint(3, 61, (batch, length), generator=torch.Generator().manual_seed(0)).to(model.device)


def generate(model, padding=0, **options):
    """Return the tokens and their logits. The first prompt begins with so much padding."""
    prompts = tokens(model)
    prompts[0, :padding] = 0
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(prompts, attention_mask=(prompts != 0).long(), do_sample=False, **options)
    return result.sequences, result.logits


def train(model):
    """Return the logits and the gradients."""
    torch.manual_seed(0)
    model.train().zero_grad()
    result = model(tokens(model), labels=tokens(model), use_cache=False)
    result.loss.backward()
    return result.logits, {name: each.grad for name, each in model.eval().named_parameters() if each.grad is not None}
