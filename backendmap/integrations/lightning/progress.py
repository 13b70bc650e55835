"""Where a fit resumes: inside an epoch after a whole step, or at the start of the next epoch.

Lightning records the hook in which it saved, and from several of them it would resume with an
epoch counted twice, or with the gradients of some batches lost.
"""

from __future__ import annotations

from typing import Any


def normalize_progress(loop: dict[str, Any], accumulation: int) -> int:
    """Edit the state dict of a fit loop. Returns the batches of the epoch that are done."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    started, current = epochs["current"]["started"], batches["current"]
    has_ended = epochs["current"]["processed"] == started
    is_over = batches["is_last_batch"] and current["processed"] == current["ready"]
    position = 0 if is_over else current["processed"] // accumulation * accumulation
    if is_over:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += not has_ended
        _set_all(batches["total"], batches["total"]["processed"])
    elif position != current["ready"]:
        _set_all(batches["total"], batches["total"]["processed"] - current["processed"] + position)
    if position != current["ready"]:
        _set_all(current, position)
        batches["is_last_batch"] = False
    # max_steps ends an epoch that has batches left.
    finished = started if is_over or not started else started - 1
    for tracker in (epochs["current"], epochs["total"]):
        _set_all(tracker, finished)
        tracker.update(ready=finished + bool(position), started=finished + bool(position))
    return position


def _set_all(tracker: dict[str, int], count: int) -> None:
    tracker.update(dict.fromkeys(tracker, count))


def seek(fit_loop: Any, position: int) -> None:
    """Make the training data continue after ``position`` batches, by reading those again."""
    fetcher = fit_loop._data_fetcher
    # Otherwise Lightning would leave out the step of a plateau scheduler after this epoch.
    fit_loop._restarting = False
    if not position:
        # With max_steps, Lightning takes any checkpoint for one from inside an epoch.
        fit_loop.on_iteration_done()
        fit_loop.epoch_loop.on_iteration_done()
    iter(fetcher)
    for count in range(position):
        # The fetcher of training_step(dataloader_iter) gives an iterator, not a batch.
        if next(getattr(fetcher, "iterator_wrapper", fetcher), None) is None:
            raise ValueError(
                f"The checkpoint is from batch {position} of an epoch, and the data has only "
                f"{count}. Resume with the data that it was saved with."
            )
    # Lightning adds them itself.
    fetcher.fetched -= position
