"""Speculative decoding without a second model: what to verify in a step, if anything."""

from __future__ import annotations

import time

import numpy as np

from llamaprefix.cache.manager import KVCacheManager
from llamaprefix.core.ngrams import Guess, Guesser
from llamaprefix.faults import log_fault
from llamaprefix.scheduler.batching import Batch
from llamaprefix.scheduler.costs import BatchCosts
from llamaprefix.scheduler.request import Request

LONGEST_DRAFT = 31
GUESSING_SHARE = 0.005  # of the time in decodes, which guessing may take beyond what it has saved
_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)  # of a batch; with so few, each is soon measured
_LEAST_CHANCE = 0.05
_LEAST_GAIN = 1.03
_FORCED_CHANCE = 0.95  # a schema forces the text, but the model may split it differently
_MOST_CREDIT = 0.05  # seconds


class Drafter:
    """Gives a step's streams their drafts, so that the most tokens come in the least time.

    A guess says how likely each of its tokens is to be sampled, and `costs` what a longer batch
    takes. Since a batch has as many tokens of each sequence, either all streams get one length, or
    those with good guesses get a batch of their own. Only the runner calls it.

    A fault in here fails no request: the step goes without drafts, and what was learnt is dropped.
    """

    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self.guesses = manager.history is not None  # else it only verifies a draft model's
        self.credit = _MOST_CREDIT if self.guesses else 0.0  # seconds that guessing may still take
        self._start_learning()

    def batches(self, streams: list[Request], reserved: int) -> list[Batch]:
        """A batch longer than 1 takes each request's `guess`. `reserved` cells are left free."""
        given = [request for request in streams if request.guess is not None]
        others = [request for request in streams if request.guess is None]
        batches = [Batch([request], self._given_length(request)) for request in given]
        if others:
            batches += self._guessed_batches(others)
        added = sum(len(requests) * length for requests, length in batches)
        state = self._manager.state
        if added == len(streams):
            return batches
        fits = all(
            (branch := request.handle.resident()) and state.has_room(branch, added + reserved)
            for request in streams
        )
        n_ctx = self._manager.n_ctx  # padding can pass it, though no request does
        fits = fits and all(r.n_computed + length <= n_ctx for rs, length in batches for r in rs)
        return batches if fits else [Batch(streams, 1)]

    def note_decode(self, batch: Batch, kept: int, seconds: float) -> None:
        """`kept` counts the tokens of the batch that stay, and `seconds` is what it took."""
        if not self.guesses:
            return
        saved = 0.0
        try:
            self.costs.note(len(batch.requests) * batch.length, seconds)
            if batch.length > 1 and self.costs:
                saved = kept * self.costs.of(len(batch.requests)) / len(batch.requests) - seconds
        except Exception:
            self._recover()
        self.credit = min(_MOST_CREDIT, self.credit + GUESSING_SHARE * seconds + max(0.0, saved))

    def note_sampled(self, request: Request, count: int) -> None:
        if request.guess is not None:
            try:
                self._guesser.learn(request.guess, request.tokens[-count:].tolist())
            except Exception:
                self._recover()
            request.guess = None

    def _start_learning(self) -> None:
        self.costs = BatchCosts()
        self._guesser = Guesser()

    def _recover(self) -> None:
        log_fault("drafting")
        self._start_learning()

    def _guessed_batches(self, streams: list[Request]) -> list[Batch]:
        if self.guesses and self.costs and self.credit > 0:
            try:
                return self._guess_and_choose(streams)
            except Exception:
                self._recover()
        return [Batch(streams, 1)]

    def _longest(self, n_streams: int) -> int:
        """A batch with drafts must be one micro-batch, for a recurrent state to roll back."""
        engine = self._manager.engine
        fitting = min(engine.n_batch, engine.most_together) // n_streams
        return max(1, min(fitting, 1 + self._manager.state.pool.rollback))

    def _given_length(self, request: Request) -> int:
        assert request.guess is not None
        return min(self._longest(1), 1 + min(len(request.guess.tokens), request.room_to_draft))

    def _guess_and_choose(self, streams: list[Request]) -> list[Batch]:
        started = time.perf_counter()
        guessed = [(r, self._guess(r)) for r in streams if r.room_to_draft and self._longest(1) > 1]
        best, least = [Batch(streams, 1)], self.costs.of(len(streams)) / len(streams) / _LEAST_GAIN
        longest = max((len(guess.tokens) for _, guess in guessed), default=0)
        for shorter, length in zip((1, *_LENGTHS), _LENGTHS, strict=False):
            if shorter > longest:
                break
            length = min(length, self._longest(1))
            gains = {request: sum(guess.chances[: length - 1]) for request, guess in guessed}
            for group in self._groups(gains, length):
                rest = [request for request in streams if request not in group]
                seconds = self._seconds(len(group) * length, len(rest), len(streams))
                if (each := seconds / (len(streams) + sum(map(gains.__getitem__, group)))) < least:
                    least = each
                    best = [Batch(group, length), *([Batch(rest, 1)] if rest else [])]
        self.credit -= time.perf_counter() - started
        return best

    def _seconds(self, n_drafting: int, n_rest: int, n_plain: int) -> float:
        """A step of two batches with so many tokens. Leaving plain steps pays for the way back."""
        costs = self.costs
        if n_rest or costs.last_size in (n_plain, 0):
            switches = 2
        else:
            switches = int(costs.last_size != n_drafting)
        return costs.of(n_drafting) + costs.of(n_rest) + switches * costs.switch

    def _groups(self, gains: dict[Request, float], length: int) -> list[list[Request]]:
        """Who might share a batch of that length: all, or those that gain about the most."""
        best = max(gains.values())
        good = [request for request, gain in gains.items() if 2 * gain >= best]
        groups = [good] if len(good) == len(gains) else [good, list(gains)]
        return [group for group in groups if length <= self._longest(len(group))]

    def _guess(self, request: Request) -> Guess:
        history, tokens = self._manager.history, request.tokens
        assert history is not None
        most = min(LONGEST_DRAFT, request.room_to_draft, self._manager.state.pool.rollback)
        request.guess = guess = Guess()
        if forced := _forced_tokens(request)[:most]:
            for token in forced:
                guess.append(token, _FORCED_CHANCE)
            tokens = np.concatenate([tokens, np.array(forced, np.int32)])
        self._guesser.extend(
            guess, tokens, history.of(request.handle.namespace), most, _LEAST_CHANCE
        )
        return guess


def _forced_tokens(request: Request) -> list[int]:
    """A grammar that raises here raises again when it samples, and fails only its own request."""
    try:
        return forced(request.tokens) if (forced := request.params.forced) else []
    except Exception:
        return []
