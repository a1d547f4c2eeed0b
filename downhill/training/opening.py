"""What a run says it has decided."""

from __future__ import annotations

from collections.abc import Iterator

from .. import graph
from ..data.feeds import ArrayFeed, Feed
from .judge import Judge
from .trainer import Trainer


def opening_lines(trainer: Trainer, feed: Feed, judge: Judge) -> Iterator[str]:
    problem, config = trainer.problem, trainer.config
    shapes = {problem.names[p]: p.get_value(borrow=True).shape for p in config.restrictions.trained}
    line = f"{config.title} trains {', '.join(f'{name} {x}' for name, x in shapes.items())}"
    line += f" on the {trainer.runner.engine.planned(problem.library)} engine"
    if set(problem.inputs).isdisjoint(graph.leaves([problem.loss])):
        yield line
    elif isinstance(feed, ArrayFeed) and feed.order.count > 1:
        yield f"{line}, in batches of {feed.size} with shuffle={feed.shuffling!r}"
    else:
        yield f"{line}, on {'all rows at once' if feed.size else 'the batches as they come'}"
    if judge.is_random and (config.settings.patience is not None or config.settings.restore_best):
        on_means = "progress is judged on means of the training loss"
        how = on_means if judge.trend else "each makes the same draws"
        yield f"validation is random, so {how}; a valid_loss without draws is better"
