"""A run's folder and its mirror, seen as one list of saves. Nothing here is remembered."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from anyshard._documents import keys
from anyshard._documents.manifest import Base, Root
from anyshard._errors import Code, Error, list_some
from anyshard._job.steps.survey import MARK, mark_of, marked_steps, numbers_in, step_in
from anyshard._read.documents import read_if_present
from anyshard._storage.store import Store
from anyshard._write.dependents import base_of

OWN, MIRROR = 0, 1
_EXPLANATION = b"The run went back to an earlier step, so it does not resume from this save.\n"


class SavedStep(NamedTuple):
    """A step's folder that has a root, sound or not."""

    number: int
    place: int
    store: Store
    mark: str  # tells one save from another, and is the same for its copies
    root: Root | None  # None if it cannot be read

    @property
    def began(self) -> str:
        """An unreadable one passes for the newest, so that nothing goes back past it unasked."""
        return keys.time_of(self.root.save_id) if self.root else "~"

    def base(self) -> Base | None:
        return base_of(self.store, self.root) if self.root else None


class Listing(NamedTuple):
    numbers: dict[int, list[int]]  # by place
    abandoned: set[str]


class Places:
    def __init__(self, stores: dict[int, Store]) -> None:
        self.stores = stores

    def step(self, number: int, place: int = OWN) -> Store:
        return step_in(self.stores[place], number)

    def saved(self, number: int, place: int = OWN) -> SavedStep | None:
        store, root = self.step(number, place), None
        if (data := read_if_present(store, keys.ROOT)) is None:
            return None
        with suppress(Error):
            root = Root.parse(data)
        return SavedStep(number, place, store, mark_of(number, data), root)

    def listing(self) -> Listing:
        names = {place: store.names() for place, store in self.stores.items()}
        marks = {name for some in names.values() for name in some if MARK.fullmatch(name)}
        return Listing({place: numbers_in(some) for place, some in names.items()}, marks)

    def saves(self, listing: Listing) -> Iterator[SavedStep]:
        """In the order that a resume prefers: the highest step, its later save, the own folder."""
        listed = {place: set(numbers) for place, numbers in listing.numbers.items()}
        for number in sorted(set().union(*listed.values()), reverse=True):
            found = [self.saved(number, place) for place in listed if number in listed[place]]
            yield from sorted(
                filter(None, found),
                key=lambda each: (each.mark not in listing.abandoned, each.began, -each.place),
                reverse=True,
            )

    def current(self) -> Iterator[SavedStep]:
        """One save of each step that has not been abandoned, newest first."""
        listing, last = self.listing(), None
        for each in self.saves(listing):
            if each.mark not in listing.abandoned and each.number != last:
                last = each.number
                yield each

    def locate(self, number: int) -> SavedStep:
        """Even if it has been abandoned."""
        only = self.listing()._replace(numbers={place: [number] for place in self.stores})
        if (found := next(self.saves(only), None)) is None:
            steps = list_some(each.number for each in self.current()) or "none"
            cause = f"there is no step {number}; the steps are: {steps}"
            raise Error(Code.NOT_FOUND, cause, file=self.stores[OWN].location)
        return found

    def is_abandoned(self, number: int) -> bool:
        """Whether the own folder has such a save of this step."""
        saved = self.saved(number)
        return saved is not None and read_if_present(self.stores[OWN], saved.mark) is not None

    def abandon(self, marks: Iterable[str], place: int = OWN) -> None:
        """The highest goes last, so a kill leaves a resume with it or with none of them."""
        for mark in sorted(marks, key=lambda mark: max(marked_steps([mark]))):
            self.stores[place].create(mark, _EXPLANATION)
        self.stores[place].flush()

    def settle(self, marks: Collection[str]) -> None:
        """Put each mark in every place, or take it away if its save is in none."""
        numbers = marked_steps(marks)
        saves = [self.saved(number, place) for number in numbers for place in self.stores]
        needed = {each.mark for each in saves if each and each.mark in marks}
        for place, store in self.stores.items() if marks else ():
            names = set(store.names())
            self.abandon(needed - names, place)
            store.delete(sorted(names.intersection(marks) - needed))
