"""A Mamba2 and an LFM2 of transformers before and after `convert`: prefill, decoding and a training step.

    python benchmarks/language_models.py cuda    (or cpu)

The models have the widths of Mamba2-1.3B and LFM2-1.2B, with four layers, a small vocabulary and random weights.
Where the `causal_conv1d` package is installed, transformers is timed both with it and without it.
"""

import argparse
import contextlib
import copy
import inspect
import statistics
import time
from unittest import mock

import torch
import transformers

import depthwise.torch as dwt
from depthwise.torch.transformers.copies import function_in

VOCABULARY = 8192
MODELS = {
    "mamba2": {"hidden_size": 2048, "num_heads": 64, "head_dim": 64, "state_size": 128, "n_groups": 1},
    "lfm2": {
        "hidden_size": 2048,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
    },
}
# Without `mamba_ssm`, Mamba2's scan takes 8 GB for every thousand tokens in some versions of transformers.
GPU_TOKENS = {"mamba2": (1, 1024), "lfm2": (4, 2048)}


def build(family, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, num_hidden_layers=4, **MODELS[family])
    with device:
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32
        )


def without_package(model):
    """Return a context in which the model's file uses its own convolution functions, although the package is there."""
    modeling = inspect.getmodule(type(model))
    names = ("causal_conv1d_fn", "causal_conv1d_update")
    own = {name: inspect.unwrap(function_in(getattr(modeling, name), name)) for name in names}
    return mock.patch.multiple(modeling, **own)


def contenders(stock):
    """Return each contender's model and the context that it runs in. Ours is the last."""
    plain = contextlib.nullcontext()
    if stock.device.type == "cuda" and transformers.utils.import_utils.is_causal_conv1d_available():
        rivals = {"stock": (stock, without_package(stock)), "causal_conv1d": (stock, plain)}
    else:
        rivals = {"stock": (stock, plain)}
    return rivals | {"converted": (dwt.convert(copy.deepcopy(stock)), plain)}


@torch.no_grad()
def prefill(model, tokens):
    model(tokens, use_cache=True, logits_to_keep=1)


def decoding(model, tokens):
    """Generate 16 tokens after a prompt of one."""
    prompts = tokens[:, :1]
    model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=16, min_new_tokens=16)


def training(model, tokens):
    """Run both passes, without an optimiser."""
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()


def seconds(work, model, context, tokens):
    wait = torch.cuda.synchronize if tokens.is_cuda else lambda: None
    with context:
        wait()
        start = time.perf_counter()
        work(model, tokens)
        wait()
        return time.perf_counter() - start


def compare(work, entrants, tokens, budget):
    """Return each contender's median seconds. They take turns, so that all meet the same machine."""
    times = {}
    for name, (model, context) in entrants.items():
        try:
            seconds(work, model.train(work is training), context, tokens)
            times[name] = []
        except (RuntimeError, TypeError) as error:  # as `mamba_ssm` raises without `causal_conv1d`
            if name == "converted":
                raise
            print(f"{name} does not run here: {str(error).splitlines()[0]}")
    names, end = list(times), time.perf_counter() + budget
    while time.perf_counter() < end or len(times["converted"]) < 3:
        names.reverse()
        for name in names:
            times[name].append(seconds(work, *entrants[name], tokens))
    return {name: statistics.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--tokens", type=int, nargs=2, metavar=("BATCH", "LENGTH"))
    parser.add_argument("--seconds", type=float, default=1.5, help="for each row")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"transformers {transformers.__version__}, median milliseconds by the clock")
    for family in MODELS:
        shape = tuple(options.tokens or (GPU_TOKENS[family] if options.device.type == "cuda" else (1, 256)))
        tokens = torch.randint(3, VOCABULARY, shape, device=options.device)
        entrants = contenders(build(family, options.device))
        assert {entry.status for entry in dwt.report(entrants["converted"][0])} == {"converted"}
        for work in (prefill, decoding, training):
            medians = compare(work, entrants, tokens, options.seconds)
            ours = medians.pop("converted")
            rivals = "".join(f"  {name} {1e3 * each:8.2f} ({each / ours:.3f}×)" for name, each in medians.items())
            print(f"{family:7}{shape!s:10}{work.__name__:9} converted {1e3 * ours:8.2f}{rivals}", flush=True)


if __name__ == "__main__":
    main()
