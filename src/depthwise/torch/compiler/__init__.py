"""The back end of `torch.compile(model, backend="depthwise")`. It rewrites Dynamo's graph, and Inductor compiles it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from depthwise.torch import compile_reports
from depthwise.torch.compiler import inductor, rewriting


class _Backend:
    """The object that the package's entry point names."""

    __name__ = "depthwise"

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        compiler = inductor.compiler(mode, options)
        entries = rewriting.rewrite(module, inductor.prefers_channels_last(module, compiler))
        compiled: Callable[..., Any] = compiler(module, example_inputs)
        # Dynamo may abandon a graph during that call and trace the code again, so only now is it reported.
        compile_reports.entries.extend(entries)
        return compiled

    def reset(self) -> None:
        """Forget what was compiled. `torch.compiler.reset` calls this."""
        compile_reports.entries.clear()
        inductor.reset()


backend = _Backend()
