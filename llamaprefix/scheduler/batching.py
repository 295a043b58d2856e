"""Cutting a step's prefills into batches.

They never share one with streams. llama.cpp keeps sequences apart only in a batch that has as
many tokens of each; in any other, every token attends over the cells of them all.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from llamaprefix.engine.context import TILE
from llamaprefix.scheduler.request import Request, Status

_MOST_SHORT = 8  # prefills of up to a tile are not cut, and so many are done in one step


class Batch(NamedTuple):
    requests: list[Request]
    length: int  # the tokens of each; past a request's own, they are its draft


def prefill_batches(prefills: list[Request], n_batch: int, chunk: int | None) -> Iterator[Batch]:
    """Each batch must be decoded before the next is asked for. The first prefills go first.

    `chunk` is the most that a long prefill may take while it keeps others waiting, and None if
    there are no others.
    """
    if chunk is None:
        yield from (_alone(request, n_batch) for request in prefills)
        return
    short = [request for request in prefills if _is_short(request)][:_MOST_SHORT]
    long = [request for request in prefills if not _is_short(request)]
    yield from _short_prefills(short, n_batch)
    if long:
        yield _alone(long[0], min(n_batch, chunk))


def _short_prefills(requests: list[Request], n_batch: int) -> Iterator[Batch]:
    """Those of about one length share a batch, and their last few tokens come after."""
    length = _length_to_share(sorted(map(_until_checkpoint, requests)), n_batch)
    sharing = [request for request in requests if 0 < length <= _until_checkpoint(request)]
    if sharing:
        yield Batch(sharing[: n_batch // length], length)
    for request in requests:
        # A last token goes with the streams of the next step.
        if request.status is Status.RUNNING and request.remaining > (request in sharing):
            yield _alone(request, n_batch)


def _is_short(request: Request) -> bool:
    has_image = any(at >= request.n_computed for at in request.image_ranges)
    return request.remaining <= TILE and not has_image


def _alone(request: Request, most: int) -> Batch:
    """An image is decoded whole."""
    if (stop := request.image_ranges.get(request.n_computed)) is not None:
        return Batch([request], stop - request.n_computed)
    return Batch([request], min(most, _until_checkpoint(request)))


def _length_to_share(lengths: list[int], n_batch: int) -> int:
    """The length that puts the most tokens in one batch, or 0 if no two would gain by it."""

    def tokens(index: int) -> int:
        return min(len(lengths) - index, n_batch // lengths[index]) * lengths[index]

    best = max(range(len(lengths) - 1), key=tokens, default=None)
    return 0 if best is None or tokens(best) <= lengths[-1] else lengths[best]


def _until_checkpoint(request: Request) -> int:
    """How many tokens the request can decode before its next checkpoint, move, image or end."""
    moves = (move.start for move in request.moves)
    stops = (*request.handle.checkpoints, *moves, *request.image_ranges)
    ahead = (at for at in stops if at > request.n_computed)
    return min([len(request.tokens), *ahead]) - request.n_computed
