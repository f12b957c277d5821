"""Training steps of timm models before and after `convert`, and the host's time for one eager call.

    python benchmarks/training.py [--device cpu --batch 4] [--models convnext_tiny ...]

One model is converted and reverted in turn, so both sides share their weights, their memory and the machine's mood.
"""

import argparse
import copy
import statistics
import time

import torch

import depthwise.torch as dwt

FORMATS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}


def seconds(work, count, device, waits=True):
    """The mean of `count` calls. Without `waits`, only the time that it takes to queue them."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        work()
    if waits:
        wait()
    return (time.perf_counter() - start) / count


def compare_steps(model, memory_format, device, options):
    """The median seconds, and then the peak bytes, of a step before and after."""
    model.to(device, memory_format=memory_format)
    x = torch.randn(options.batch, 3, options.size, options.size, device=device).to(memory_format=memory_format)
    labels = torch.randint(1000, (options.batch,), device=device)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step():
        with torch.autocast(device.type, torch.bfloat16, enabled=options.autocast):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    times, peaks = ([], []), [0, 0]
    for turn in range(options.rounds + 1):
        for side, change in enumerate((dwt.revert, dwt.convert)):
            change(model)
            step()
            if not turn:  # it compiled kernels, and let cuDNN search
                continue
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)
            times[side].append(seconds(step, options.steps, device))
            peaks[side] = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
    return [statistics.median(each) for each in times], peaks


def compare_host_times(memory_format, autocast, device):
    """For each kind of call, the seconds of nn.Conv2d and of ours, on a layer whose kernels take less than that."""
    theirs = torch.nn.Conv2d(32, 32, 3, padding=1, groups=32).to(device, memory_format=memory_format)
    x = torch.randn(2, 32, 8, 8).to(device, torch.bfloat16 if autocast else None, memory_format=memory_format)
    grad = torch.randn_like(x.requires_grad_())

    def calls(layer):
        def both():
            layer(x).backward(grad)
            x.grad = layer.weight.grad = layer.bias.grad = None

        return {"no_grad": lambda: layer(x), "forward": lambda: layer(x), "forward+backward": both}

    sides, results = (calls(theirs), calls(dwt.convert(copy.deepcopy(theirs)))), {}
    for kind in sides[0]:
        # Autocast caches its casts of the weights, as it cannot in training, where each is used once.
        casting = torch.autocast(device.type, torch.bfloat16, enabled=autocast, cache_enabled=False)
        with casting, torch.set_grad_enabled(kind != "no_grad"):
            rounds = [[seconds(side[kind], 50, device, waits=False) for side in sides] for _ in range(12)]
        results[kind] = [statistics.median(each) for each in zip(*rounds[1:], strict=True)]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--models", nargs="*", default=["convnext_tiny", "mobilenetv2_100", "efficientnet_b0"])
    parser.add_argument("--batch", type=int, help="default: 128, or 4 on the CPU")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--autocast", action=argparse.BooleanOptionalAction, help="bfloat16; default: on a GPU")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--host", action=argparse.BooleanOptionalAction, default=True, help="time single calls too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in each round; default: 5, or 1 on the CPU")
    options = parser.parse_args()
    device, is_gpu = options.device, options.device.type == "cuda"
    options.batch, options.steps = options.batch or (128 if is_gpu else 4), options.steps or (5 if is_gpu else 1)
    options.autocast = is_gpu if options.autocast is None else options.autocast
    torch.backends.cudnn.benchmark = True
    machine = torch.cuda.get_device_name(device) if is_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}, PyTorch {torch.__version__}")

    formats = {name: FORMATS[name] for name in options.formats}
    if options.host:
        print(f"\n{'host µs per call':<52}{'PyTorch':>8}{'ours':>8}{'ratio':>8}")
    for name, memory_format in formats.items() if options.host else ():
        for autocast in dict.fromkeys([False, options.autocast]):
            for kind, (theirs, ours) in compare_host_times(memory_format, autocast, device).items():
                label = f"{name}, {'autocast' if autocast else 'float32'}, {kind}"
                print(f"{label:<52}{theirs * 1e6:8.1f}{ours * 1e6:8.1f}{ours / theirs:8.2f}", flush=True)
    if not options.models:
        return

    import timm

    title = f"batch {options.batch}, {'bfloat16 autocast' if options.autocast else 'float32'}"
    print(f"\n{title:<36}{'ms before':>10}{'after':>8}{'speed-up':>10}" + f"{'MiB before':>12}{'after':>8}" * is_gpu)
    for model_name in options.models:
        model = timm.create_model(model_name)
        for name, memory_format in formats.items():
            (before, after), peaks = compare_steps(model, memory_format, device, options)
            row = f"{f'{model_name}, {name}':<36}{before * 1e3:10.1f}{after * 1e3:8.1f}{before / after:10.2f}"
            print(row + f"{peaks[0] / 2**20:12.0f}{peaks[1] / 2**20:8.0f}" * is_gpu, flush=True)


if __name__ == "__main__":
    main()
