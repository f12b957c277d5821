"""The trials of single schedules are worth nothing unless the schedule that they name is the one that runs."""

import pytest
import trials
from cases import Case

from depthwise.selection import heuristics

CASE = Case((6, 7), 4)


def test_a_call_that_ran_before_takes_the_forced_schedule():
    CASE.verify("cpu")
    with trials.forced("im2col", trials.cheapest) as taken:
        CASE.verify("cpu")
    assert [schedule.name for schedule in taken] == ["im2col"]


def test_a_forced_choice_is_not_remembered(own_cache):
    with trials.forced("im2col", trials.cheapest):
        CASE.verify("cpu")
    assert CASE.plan(*CASE.operands()).schedule.name != "im2col"


def test_a_trial_fails_if_another_schedule_runs():
    choose = heuristics.choose
    with (
        pytest.raises(AssertionError, match="were forced, but"),
        trials.forced("im2col", trials.cheapest),
        pytest.MonkeyPatch.context() as patch,
    ):
        forcing = heuristics.choose
        patch.setattr(heuristics, "choose", lambda *arguments: forcing(*arguments) and choose(*arguments))
        CASE.verify("cpu")


def test_a_trial_fails_if_nothing_runs():
    with pytest.raises(AssertionError, match="no schedule was asked for"), trials.forced("im2col", trials.cheapest):
        pass
