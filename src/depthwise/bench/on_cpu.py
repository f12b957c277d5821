"""Check and time a workload on the CPU, beside every peer that can run it."""

from dataclasses import replace
from functools import partial

import depthwise as dw
from depthwise.bench import peers
from depthwise.bench.host_timing import Timed, interleaved
from depthwise.bench.records import Measurement, PeerTime
from depthwise.bench.workload import Workload


def measure(workload: Workload) -> Measurement:
    settings, threads = workload.settings, dw.get_num_threads()
    x = workload.images(settings.layout).reshape(workload.own_shape())
    plan = workload.plan(x)
    y = plan(x)
    y.fill(workload.blank)
    plan(x, out=y)
    checked = Measurement(str(plan.schedule), workload.error_ratio(y[workload.probe_places]))
    if not checked.correct:
        return checked

    contenders: dict[str, peers.Contender] = {}
    absent: dict[str, str] = {}
    for name in peers.NAMES if settings.peers else ():
        try:
            contenders[name] = _at_its_best(name, workload, threads)
        except peers.UnavailableError as error:
            absent[name] = str(error)

    own = [Timed(partial(plan, x, out=y))]
    if any(contender.allocates for contender in contenders.values()):
        own.append(Timed(partial(plan, x)))
    times = interleaved([*own, *(each.timed for each in contenders.values())], settings.rounds, threads)
    with_out, allocating = times[0], times[len(own) - 1]
    compared = {
        name: PeerTime(seconds, allocating if contender.allocates else with_out, contender.note)
        for (name, contender), seconds in zip(contenders.items(), times[len(own) :], strict=True)
    }
    return replace(checked, seconds=times[0], peers=compared, absent=absent)


def _at_its_best(name: str, workload: Workload, threads: int) -> peers.Contender:
    """Peers run a 1-D layer as an image, and which way up it lies can change their time severalfold."""
    as_given = peers.prepare(name, workload, threads)
    if not workload.layer.is_1d:
        return as_given
    try:
        as_column = peers.prepare(name, workload.as_column(), threads)
    except peers.UnavailableError:
        return as_given
    row_seconds, column_seconds = interleaved([as_given.timed, as_column.timed], rounds=2, threads=threads)
    return as_column if column_seconds < row_seconds else as_given
