"""A publisher's steps and a follower's updates, made by all the ranks of a framework's job."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from anyshard._job.background import PendingSave
from anyshard._job.collective_load import load_from
from anyshard._job.framework import Described, Framework, Options
from anyshard._job.publishing.follower import BaseFollower
from anyshard._job.publishing.publisher import BasePublisher
from anyshard._job.team import Team
from anyshard._read.loader import Loader


def publish(
    framework: Framework[Any], publisher: BasePublisher, step: int, state: Any, options: Options
) -> str:
    return publisher._publish(step, *_describing(framework, publisher, state, options))


def publish_async(
    framework: Framework[Any], publisher: BasePublisher, step: int, state: Any, options: Options
) -> PendingSave[str]:
    return publisher._publish_async(step, *_describing(framework, publisher, state, options))


def update(
    framework: Framework[Any],
    follower: BaseFollower,
    step: int | None,
    state: Any,
    options: Options,
) -> int | None:
    def load(team: Team, loader: Loader) -> None:
        load_from(framework, team, loader, state, options, follower._transform)

    return follower._with_step(partial(framework.team, options=options), step, load)


def _describing(
    framework: Framework[Any], publisher: BasePublisher, state: Any, options: Options
) -> tuple[Team, Callable[[], Described]]:
    team = framework.team("publishing", options)

    def describe() -> Described:
        publisher._advice = framework.advice
        if publisher._transform.steps and publisher._transform.config is None:
            publisher._size_transform_by(framework.config_in(state))
        return framework.describe(team, state, options).agree()

    return team, describe
