"""The public Publisher and Follower."""

from __future__ import annotations

from typing import Unpack

import torch

from anyshard._job.background import PendingSave
from anyshard._job.publishing import collective
from anyshard._job.publishing.follower import BaseFollower
from anyshard._job.publishing.publisher import BasePublisher
from anyshard._options import check_keywords, listing_options
from anyshard.torch._framework import pytorch
from anyshard.torch._live.entries import JobState
from anyshard.torch._options import PublishOptions, TeamOptions, UpdateOptions


class Publisher(BasePublisher):
    """As `anyshard.Publisher`, but every rank makes one and calls it. No rank gathers a tensor."""

    @listing_options(PublishOptions, TeamOptions)
    def publish(self, step: int, state: JobState, **options: Unpack[PublishOptions]) -> str:
        """Commit `state` as `step`, and return the save id. It is as for `anyshard.torch.save`."""
        check_keywords(options, PublishOptions.__annotations__)
        return collective.publish(pytorch(), self, step, state, options)

    @listing_options(PublishOptions, TeamOptions)
    def publish_async(
        self, step: int, state: JobState, **options: Unpack[PublishOptions]
    ) -> PendingSave[str]:
        """As `publish`, but return once the tensors have been read. They may then change.

        The next step waits for this one, and raises its error if no `wait` has.
        """
        check_keywords(options, PublishOptions.__annotations__)
        return collective.publish_async(pytorch(), self, step, state, options)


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
        check_keywords(options, UpdateOptions.__annotations__)
        with torch.no_grad():
            return collective.update(pytorch(), self, step, state, options)
