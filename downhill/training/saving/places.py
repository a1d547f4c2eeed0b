"""The place that a feed has reached in its data."""

from __future__ import annotations

from itertools import islice

from ...updates.options import warn
from ..feeds import ArrayFeed, Feed, NoData, StreamFeed
from .archive import Tree
from .values import kind, random_state, set_random_state


def has_place(feed: Feed) -> bool:
    """Whether an epoch of `feed` depends on the ones before it."""
    return isinstance(feed, ArrayFeed) and not feed._sample


def place_of(feed: Feed) -> Tree | None:
    if not (isinstance(feed, ArrayFeed) and has_place(feed)):
        return None
    deck = feed.deck
    return {
        "rows": deck.length,
        "batch_size": deck.size,
        "shuffle": feed.shuffling,
        "rng": random_state(feed.dataset.rng),
        "starts": deck.starts,
        "order": deck.order,
        "position": deck.position,
        "taken": feed.taken,
    }


def return_to(feed: Feed, place: Tree | None, taken: int = 0) -> None:
    """Go to `place`, or in a stream, to `taken` batches into an epoch."""
    if isinstance(feed, StreamFeed) and taken:
        stream = feed.stream
        if stream.length is None:  # the source starts over with each epoch
            feed._epoch = islice(stream.epoch(), taken, None)
        else:
            feed._epoch = islice(stream.epoch(), max(stream.length - taken, 0))
    if isinstance(feed, NoData):
        feed.epoch_done = bool(taken)
    if not (place and isinstance(feed, ArrayFeed) and has_place(feed)):
        return
    if kind(feed.dataset.rng) == kind(place["rng"]):
        set_random_state(feed.dataset.rng, place["rng"])
    deck = feed.deck
    if (place["rows"], place["batch_size"]) != (deck.length, deck.size):
        warn(
            f"the checkpoint was saved with {place['rows']} rows in batches of "
            f"{place['batch_size']}, and {feed.name} has {deck.length} in batches of {deck.size}; "
            "a new pass over it begins"
        )
        return
    if feed.shuffling == "auto":
        feed.shuffling = place["shuffle"] or "auto"
    for rows in (place["starts"], place["order"]):  # engines trust these
        if rows is not None and not (
            rows.dtype == "int64" and 0 <= rows.min() <= rows.max() < deck.length
        ):
            raise ValueError(f"the checkpoint's order of rows doesn't fit {feed.name}")
    deck.arrange(place["starts"], place["order"], place["position"])
    feed.taken = place["taken"]
