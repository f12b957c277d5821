"""Whole training steps of timm's models: plain `torch.compile`, the back end, and `convert`, eager and compiled.

    python benchmarks/compiled.py --curve 250
    python benchmarks/compiled.py --variants eager converted --batches 32 128 256 --graph-batches
    python benchmarks/compiled.py --variants compiled converted-compiled --batches 32 128 --graph-batches
    python benchmarks/compiled.py --device cpu --models mobilenetv2_100 --batches 16

Steps are in channels_last with fused AdamW, and on a GPU under bfloat16 autocast. Each variant is a process with empty
caches. They compile side by side, so their compile times compare only with each other. Then they take turns on the
device, while nothing else runs.
"""

import argparse
import copy
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import torch

# Each variant, and the one that it is compared with.
BASELINES = {
    "eager": None,
    "converted": "eager",
    "compiled": None,
    "converted-compiled": "compiled",
    "backend": "compiled",
}
EAGER = ("eager", "converted")
CLASSES = 100


class Trainer:
    """One variant of one model, in its own process. The main process calls its methods by name."""

    def __init__(self, model, variant, mode, options, pipe):
        import timm

        self.options, self.pipe, self.device = options, pipe, torch.device(options.device)
        self.is_gpu, self.is_compiled = self.device.type == "cuda", variant not in EAGER
        torch.backends.cudnn.benchmark = options.cudnn_benchmark
        torch.manual_seed(0)
        self.model = timm.create_model(model).to(self.device, memory_format=torch.channels_last)
        self.initial = copy.deepcopy(self.model.state_dict())
        self.forward, backend = self.model, "inductor"
        if variant.startswith("converted"):
            import depthwise.torch as dwt

            dwt.convert(self.model)
        if variant == "backend":  # the name "depthwise" would need the package to be installed
            from depthwise.torch.compiler import backend
        if self.is_compiled:
            # Both passes are then compiled before the first step takes its memory.
            torch._functorch.config.force_non_lazy_backward_lowering = True
            self.forward = torch.compile(self.model, backend=backend, mode=mode, dynamic=False)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-3, fused=True)
        self.patterns = torch.randn(CLASSES, 3, 7, 7).to(self.device)

    def data(self, batch, seed):
        """Noisy images, each of which shows the pattern of its class."""
        random, size = torch.Generator(self.device).manual_seed(seed), self.options.size
        labels = torch.randint(CLASSES, (batch,), generator=random, device=self.device)
        noise = torch.randn(batch, 3, size, size, generator=random, device=self.device)
        images = noise + 0.25 * torch.nn.functional.interpolate(self.patterns[labels], size)
        return images.to(memory_format=torch.channels_last), labels

    def autocast(self):
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_gpu)

    def step(self, images, labels):
        with self.autocast():
            loss = torch.nn.functional.cross_entropy(self.forward(images), labels)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()

    def clock(self):
        if self.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def release(self):
        torch.cuda.empty_cache()

    def start(self, batches):
        """Compile, wait for leave to take memory, and make the first steps. Return the seconds and the peak bytes."""
        marks = [self.clock()]

        def ask(*_):
            if len(marks) == 1:
                marks.append(time.perf_counter())
                self.pipe.send("compiled")
                self.pipe.recv()
                marks.append(time.perf_counter())

        if self.is_compiled:
            torch._dynamo.on_compile_end(ask)
        else:
            ask()
        peaks = {}
        for batch in batches:
            data = self.data(batch, 0)
            self.step(*data)
            marks.append(self.clock())
            if self.is_gpu:
                torch.cuda.reset_peak_memory_stats()
            for _ in range(3 if self.is_gpu else 1):  # a CUDA graph is recorded in one of these
                self.step(*data)
            peaks[batch] = torch.cuda.max_memory_allocated() if self.is_gpu else 0
        self.release()
        return marks[1] - marks[0], marks[3] - marks[2], peaks

    def time(self, batch):
        data = self.data(batch, 0)
        for _ in range(2 if self.is_gpu else 1):
            self.step(*data)
        start = self.clock()
        for _ in range(self.options.steps):
            self.step(*data)
        return (self.clock() - start) / self.options.steps

    def profile(self, batch):
        """Return the name, count and device microseconds of each kernel of a step."""
        data = self.data(batch, 0)
        activity = torch.profiler.ProfilerActivity.CUDA if self.is_gpu else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as profile:
            self.step(*data)
            self.clock()
        field = "self_device_time_total" if self.is_gpu else "self_cpu_time_total"
        return [(each.key, each.count, getattr(each, field)) for each in profile.key_averages() if getattr(each, field)]

    def curve(self, batch, run):
        """Train from the start. Return the mean loss of each tenth, and the loss and accuracy in evaluation mode."""
        self.model.load_state_dict(self.initial)
        self.optimiser.state.clear()
        count, losses = self.options.curve, []
        for index in range(count):
            self.optimiser.param_groups[0]["lr"] = 1e-3 * min(5 * (index + 1) / count, 1.25 * (1 - index / count))
            losses.append(self.step(*self.data(batch, run * (count + 1) + index)))
        images, labels = self.data(batch, run * (count + 1) + count)
        with torch.no_grad(), self.autocast():
            logits = self.model.eval()(images).float()
        self.model.train()
        means = [part.mean().item() for part in torch.stack(losses).tensor_split(min(10, count))]
        loss = torch.nn.functional.cross_entropy(logits, labels).item()
        return means, loss, (logits.argmax(1) == labels).float().mean().item()


def serve(pipe, *arguments):
    trainer = Trainer(*arguments, pipe)
    while request := pipe.recv():
        pipe.send(getattr(trainer, request[0])(*request[1:]))


@dataclass(eq=False)
class Worker:
    model: str
    variant: str
    batches: list
    mode: str | None
    peaks: dict = field(default_factory=dict)
    seconds: float = 0

    def launch(self, folder, options):
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(options.compile_threads)}
        for name in ("TORCHINDUCTOR", "TRITON", "DEPTHWISE"):
            environment[f"{name}_CACHE_DIR"] = (
                f"{folder}/{self.model}-{self.variant}-{self.batches[0]}-{self.mode}/{name}"
            )
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        os.environ.update(environment)  # the new process starts with these
        arguments = (theirs, self.model, self.variant, self.mode, options)
        self.process = context.Process(target=serve, args=arguments)
        self.process.start()
        theirs.close()
        self.pipe.send(("start", self.batches))

    def call(self, *request):
        self.pipe.send(request)
        return self.pipe.recv()

    def label(self, batch=None):
        return f"{self.model}, batch {batch or self.batches}{', CUDA graphs' * bool(self.mode)}"


def start_all(workers, options):
    """Let the workers compile, and admit their first steps as the device's memory allows. Return those that finish."""
    begun, pending, waiting, running, ready = time.monotonic(), {each.pipe: each for each in workers}, [], [], []

    def images(group):
        return sum(max(each.batches) for each in group)

    while pending and (pipes := wait(list(pending), max(0, options.deadline - (time.monotonic() - begun)))):
        for pipe in pipes:
            worker = pending[pipe]
            try:
                message = pipe.recv()
            except (EOFError, ConnectionError):
                message = None
            if message == "compiled":
                waiting.append(worker)
                print(f"{time.monotonic() - begun:5.0f} s  {worker.label()}, {worker.variant}: compiled", flush=True)
                continue
            del pending[pipe]
            running, waiting = ([each for each in group if each is not worker] for group in (running, waiting))
            text = "FAILED"
            if message:
                worker.seconds, worker.peaks = message[0] + message[1], message[2]
                text = f"{message[0]:.1f} s to compile and {message[1]:.1f} s for the first step"
                ready.append(worker)
            print(f"{time.monotonic() - begun:5.0f} s  {worker.label()}, {worker.variant}: {text}", flush=True)
        held = images(each for each in ready if each.mode)  # CUDA graphs keep their memory
        for worker in list(waiting):
            if not running or held + images([*running, worker]) <= options.images:
                waiting.remove(worker)
                running.append(worker)
                worker.pipe.send("go")
    for worker in pending.values():
        print(f"{worker.label()}, {worker.variant}: not ready by the deadline", flush=True)
        worker.process.kill()
    return ready


def compare(group, batch, options, speedups):
    times = {each: [] for each in group}
    for _, worker in itertools.product(range(options.rounds), group):
        times[worker].append(worker.call("time", batch))
        worker.call("release")  # several large variants do not fit in memory together
    medians, by_variant = (
        {each: statistics.median(times[each]) for each in group},
        {each.variant: each for each in group},
    )
    columns = f"{'ms':>7}{'range':>14}{'speed-up':>10}{'MiB':>8}{'ratio':>7}{'start s':>9}{'ratio':>7}"
    print(f"\n{group[0].label(batch):<48}{columns}")
    for worker in group:
        base, peak = by_variant.get(BASELINES[worker.variant], worker), worker.peaks[batch]
        speedup, spread = (
            medians[base] / medians[worker],
            f"{min(times[worker]) * 1e3:.1f}-{max(times[worker]) * 1e3:.1f}",
        )
        print(
            f"  {worker.variant:<46}{medians[worker] * 1e3:7.1f}{spread:>14}{speedup:10.2f}{peak / 2**20:8.0f}"
            f"{peak / (base.peaks[batch] or 1):7.2f}{worker.seconds:9.1f}{worker.seconds / base.seconds:7.2f}",
            flush=True,
        )
        if base is not worker:
            speedups.setdefault(f"{worker.variant}, batch {batch}{', CUDA graphs' * bool(worker.mode)}", []).append(
                speedup
            )


def show_profile(worker, batch, count):
    kernels = sorted(worker.call("profile", batch), key=lambda each: -each[2])
    total, launches = sum(each[2] for each in kernels) / 1e3, sum(each[1] for each in kernels)
    print(f"\n{worker.label(batch)}, {worker.variant}: {total:.2f} ms in {launches} kernels")
    for name, calls, microseconds in kernels[:count]:
        print(f"  {microseconds:7.0f} µs {calls:3} × {name[:90]}", flush=True)
    worker.call("release")


def show_curves(group, batch, runs):
    """Each run has its own data, which shows how far chance alone moves a curve."""
    print(f"\n{group[0].label(batch)}: the loss in each tenth of the training")
    for run, worker in itertools.product(range(runs), group):
        means, loss, accuracy = worker.call("curve", batch, run)
        losses = " ".join(f"{each:.3f}" for each in means)
        print(f"  {worker.variant:<20}{losses}; in evaluation {loss:.3f} and {accuracy:.1%} right", flush=True)
        worker.call("release")


def attempt(function, *arguments):
    """A worker that fails has printed its error, and the others' figures are still wanted."""
    try:
        function(*arguments)
    except (EOFError, ConnectionError):
        print("FAILED", flush=True)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--models", nargs="+", default=["mobilenetv2_100", "efficientnet_b0", "convnext_tiny"])
    parser.add_argument("--variants", nargs="+", choices=BASELINES, default=["compiled", "backend"])
    parser.add_argument("--batches", nargs="*", type=int, default=[256], help="batch sizes in the default mode")
    parser.add_argument("--graph-batches", nargs="*", type=int, help='with mode="reduce-overhead"; 128 on a GPU')
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="in each round")
    parser.add_argument("--curve", type=int, default=0, help="train for so many steps, in each model's first setting")
    parser.add_argument("--curve-runs", type=int, default=2)
    parser.add_argument("--profile", type=int, default=0, help="list so many of the last variant's longest kernels")
    parser.add_argument("--cudnn-benchmark", action="store_true")
    parser.add_argument("--compile-threads", type=int, default=3, help="Inductor's workers in each process")
    parser.add_argument("--images", type=int, default=1100, help="how many images' first steps fit in memory at once")
    parser.add_argument("--deadline", type=float, default=3600, help="seconds after which only what is ready is timed")
    options = parser.parse_args()
    if options.graph_batches is None:
        options.graph_batches = [128] if options.device.startswith("cuda") else []
    return options


def main():
    options = parse()
    settings = [
        *((each, "reduce-overhead") for each in options.graph_batches),
        *((each, None) for each in options.batches),
    ]
    workers = []
    for model, variant in itertools.product(options.models, options.variants):
        if variant not in EAGER:
            workers += [Worker(model, variant, [batch], mode) for batch, mode in settings]
        elif options.batches:
            workers.append(Worker(model, variant, options.batches, None))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for worker in workers:
                worker.launch(folder, options)
            ready, groups, speedups = start_all(workers, options), [], {}
            for (batch, mode), model in itertools.product(settings, options.models):
                if group := [
                    each for each in ready if (each.model, each.mode) == (model, mode) and batch in each.batches
                ]:
                    groups.append((group, batch))
                    attempt(compare, group, batch, options, speedups)
            print()
            for name, values in speedups.items():
                print(f"{name}: {statistics.geometric_mean(values):.2f}× in the geometric mean", flush=True)
            firsts = {group[0].model: (group, batch) for group, batch in reversed(groups)}.values()
            for group, batch in firsts if options.profile else ():
                attempt(show_profile, group[-1], batch, options.profile)
            for group, batch in firsts if options.curve else ():
                attempt(show_curves, group, batch, options.curve_runs)
        finally:
            for worker in workers:
                if hasattr(worker, "process"):
                    worker.process.kill()


if __name__ == "__main__":
    main()
