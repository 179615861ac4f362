"""PBT's decisions, from plain data and with no Tune."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrain.tuning.checkpoint_retention import needed_checkpoints
from distrain.tuning.policy import (
    MemberStatus,
    best_donor,
    bystanders,
    plan_release,
    plan_turn,
    quantiles,
)


def waiting(score, round=1, **others):
    return MemberStatus(round, score, is_waiting=True, **others)


def test_nan_is_always_replaced_and_never_copied():
    scores = {"a": math.nan, "b": 1.0, "c": 2.0, "d": math.nan}
    assert quantiles(scores, 0.25) == (["a", "d"], ["c"])
    assert quantiles({"a": math.nan, "b": math.nan}, 0.5) == ([], [])


def test_the_worst_quarter_draws_its_donors_from_the_best_quarter():
    members = dict(zip("abcdefgh", map(waiting, [5, 1, 8, 3, 7, 0, 4, 6]), strict=True))
    plan = plan_release(members, synch=True, fraction=0.25)
    assert (plan.released, plan.recipients, plan.donors) == (list(members), ["b", "f"], ["e", "c"])
    generator, reference = np.random.default_rng(3), np.random.default_rng(3)
    drawn = [plan.draw_donor(generator) for _ in range(20)]
    assert drawn == ["ec"[reference.integers(2)] for _ in range(20)]


@pytest.mark.parametrize("late", [MemberStatus(0), waiting(2, is_saving=True)])
def test_only_a_synchronous_barrier_waits_for_a_member_that_trains_or_saves(late):
    members = {"a": waiting(1), "b": waiting(3), "late": late}
    assert plan_release(members, synch=True, fraction=0.25).released == []
    plan = plan_release(members, synch=False, fraction=0.25)
    assert (plan.released, plan.recipients, plan.donors) == (["a", "b"], ["a"], ["b"])


def test_members_that_are_a_round_behind_catch_up_among_themselves():
    members = {"ahead": waiting(9, round=3), "a": waiting(1, round=2), "b": waiting(2, round=2)}
    plan = plan_release(members, synch=True, fraction=0.5)
    assert (plan.released, plan.recipients, plan.donors) == (["a", "b"], ["a"], ["b"])


@pytest.mark.parametrize("best", [waiting(9, is_saving=True), waiting(9, has_checkpoint=False)])
def test_no_member_is_copied_before_its_score_has_a_checkpoint(best):
    members = {"a": waiting(1), "best": best, "diverged": waiting(math.nan)}
    assert plan_release(members, synch=False, fraction=0.25).recipients == []
    assert best_donor(members) == "a"
    assert best_donor({"diverged": waiting(math.nan), "new": MemberStatus(0)}) is None


@pytest.mark.parametrize(
    ("first", "second", "is_full", "expected"),
    [
        (waiting(1), "queued", False, ("a", "b")),
        (waiting(1), "paused", True, ("a", "b")),
        (waiting(1), "paused", False, (None, "b")),
        (waiting(1), "starting", True, (None, None)),
        (waiting(1, is_saving=True), "paused", True, (None, None)),
        (waiting(1, state="paused"), "queued", False, (None, None)),
        (MemberStatus(1), "paused", True, (None, None)),
    ],
)
def test_only_an_idle_member_gives_its_actor_to_a_blocked_one(first, second, is_full, expected):
    assert plan_turn({"a": first, "b": MemberStatus(0, state=second)}, [], is_full) == expected


def test_a_released_member_yields_only_to_one_that_is_behind():
    paused = {"b": MemberStatus(2, state="paused"), "c": MemberStatus(1, state="paused")}
    assert plan_turn({"a": MemberStatus(2)} | paused, ["a"], is_full=True) == ("a", "c")
    assert plan_turn({"a": MemberStatus(1)} | paused, ["a"], is_full=True) == (None, None)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.floats(), st.integers(1, 3)), min_size=1), st.booleans())
def test_a_population_that_is_all_ready_moves_on_and_copies_upwards(rows, synch):
    members = {index: waiting(score, round) for index, (score, round) in enumerate(rows)}
    plan = plan_release(members, synch, fraction=0.25)
    assert plan.released and not set(plan.recipients) & set(plan.donors)
    for donor in (members[index].score for index in plan.donors):
        assert math.isfinite(donor)
        assert not any(donor < members[index].score < math.inf for index in plan.recipients)


def test_each_trials_latest_checkpoint_is_kept_with_the_first_of_the_best():
    values = {"a1": 0.2, "a2": 0.5, "b1": 0.2, "b2": math.nan, "c1": -math.inf}
    assert needed_checkpoints(["a2", "b2", None], values, "min") == {"a1", "a2", "b2"}
    assert needed_checkpoints(["b2"], values, "max") == {"a2", "b2"}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.sampled_from([*map(float, range(9)), math.nan, math.inf]), min_size=2, max_size=12),
    st.sampled_from([0.1, 0.25, 0.5]),
)
def test_letting_bystanders_go_early_changes_no_decision(scores, fraction):
    whole = plan_release(dict(enumerate(map(waiting, scores))), True, fraction)
    members, gone = dict.fromkeys(range(len(scores)), MemberStatus(0)), []
    for index, score in enumerate(scores):
        members[index] = waiting(score)
        for key in bystanders(members, fraction, gone):
            members[key] = MemberStatus(1, scores[key])
            gone.append(scores[key])
    plan = plan_release(members, True, fraction, gone)
    assert (plan.recipients, plan.donors) == (whole.recipients, whole.donors)


def test_the_middle_of_a_population_does_not_wait_for_its_last_member():
    members = dict(zip("abcdefg", map(waiting, range(7)), strict=True))
    assert bystanders(members | {"late": MemberStatus(0)}, 0.25) == ["c", "d", "e"]
    assert bystanders(members | {"late": MemberStatus(0, state="paused")}, 0.25) == []
