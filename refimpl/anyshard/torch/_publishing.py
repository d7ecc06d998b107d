"""The public Publisher and Follower."""

from __future__ import annotations

from functools import partial
from typing import Unpack

import torch

from anyshard._job.background import PendingSave
from anyshard._job.collective_load import load_from
from anyshard._job.framework import Described, Options
from anyshard._job.publishing.follower import BaseFollower
from anyshard._job.publishing.publisher import BasePublisher
from anyshard._options import check_keywords, listing_options
from anyshard._read.loader import Loader
from anyshard.torch._framework import PyTorch, pytorch
from anyshard.torch._live.entries import JobState
from anyshard.torch._options import PublishOptions, TeamOptions, UpdateOptions
from anyshard.torch._team import TorchTeam


class Publisher(BasePublisher):
    """As `anyshard.Publisher`, but every rank makes one and calls it. No rank gathers a tensor."""

    _advice = PyTorch.advice

    @listing_options(PublishOptions, TeamOptions)
    def publish(self, step: int, state: JobState, **options: Unpack[PublishOptions]) -> str:
        """Commit `state` as `step`, and return the save id. It is as for `anyshard.torch.save`."""
        team = pytorch().team("publishing", options)
        return self._publish(team, step, partial(self._describe, team, state, options))

    @listing_options(PublishOptions, TeamOptions)
    def publish_async(
        self, step: int, state: JobState, **options: Unpack[PublishOptions]
    ) -> PendingSave[str]:
        """As `publish`, but return once the tensors have been read. They may then change.

        The next step waits for this one, and raises its error if no `wait` has.
        """
        team = pytorch().team("publishing", options)
        return self._publish_async(team, step, partial(self._describe, team, state, options))

    def _describe(self, team: TorchTeam, state: JobState, options: Options) -> Described:
        check_keywords(options, PublishOptions.__annotations__)
        if self._transform.steps and self._transform.config is None:
            self._size_transform_by(pytorch().config_in(state))
        return pytorch().describe(team, state, options).agree()


class Follower(BaseFollower):
    """As `anyshard.Follower`, but every rank makes one. Only `update` waits for other ranks."""

    @listing_options(UpdateOptions, TeamOptions)
    def update(
        self, state: JobState, *, step: int | None = None, **options: Unpack[UpdateOptions]
    ) -> int | None:
        """Bring `state` to the newest step in place, and return that. With none, change nothing.

        Every rank calls this, and all reach the same step.

        Args:
            state: as for `anyshard.torch.load`.
            step: go to this one instead, whether it is later or earlier.
        """

        def load(team: TorchTeam, loader: Loader) -> None:
            load_from(pytorch(), team, loader, state, options, self._transform)

        check_keywords(options, UpdateOptions.__annotations__)
        with torch.no_grad():
            return self._with_step(partial(TorchTeam, options=options), step, load)
