import itertools
import random

import pytest
from pass_tools import after, begin, finish, layer

from depthwise.graph.passes.memory import plan_memory


def _network(rng):
    """Blocks that widen and narrow, with skip connections and some early outputs."""
    graph, x = begin((1, 16, 16, 4))
    made = [(x, 4)]
    for _ in range(40):
        (value, channels), filters = rng.choice(made[-3:]), rng.choice((4, 8, 24, 48))
        y = layer(graph, value, filters, channels=channels)
        alike = [each for each, count in made[-8:] if count == filters]
        made.append((graph.apply("add", y, rng.choice(alike)) if alike else y, filters))
    return after(finish(graph, made[-1][0], *(each for each, _ in rng.sample(made, 3))))


@pytest.mark.parametrize("seed", range(30))
def test_live_tensors_never_share_memory_and_little_is_wasted(seed):
    graph = _network(random.Random(seed))
    plan, most = plan_memory(graph), 0
    for step in range(len(graph.nodes)):
        made = {*graph.inputs, *(node.output for node in graph.nodes[: step + 1])}
        wanted = {*graph.outputs, graph.nodes[step].output, *(v for node in graph.nodes[step:] for v in node.inputs)}
        spans = sorted((plan.offsets[each], plan.offsets[each] + each.nbytes) for each in made & wanted)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise([*spans, (plan.nbytes,)]))
        most = max(most, sum(stop - start for start, stop in spans))
    assert plan.most_alive == most
    assert plan.nbytes <= 1.2 * most
