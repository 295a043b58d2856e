"""What a decode costs on this machine, as measured while generating."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque

import numpy as np

_HOPED_COST = 0.2  # of a further token, in steps, until a batch that long has been measured
_SAMPLES, _SWITCH_SAMPLES, _PACE_SAMPLES = 7, 15, 5
_EPOCH = 4096  # decodes; a size that none of them had is forgotten, and so is tried afresh


class BatchCosts:
    """Predicts the seconds that a decode of so many tokens takes.

    A time is the size's own factor, times a *pace* that all sizes share. The pace follows the
    length of the context and the machine's load, so that a size which was last tried a while ago
    stays comparable with the others.

    A decode of another size than the one before also rebuilds the graph, which takes `switch`
    seconds more. That is measured from two decodes of one size in a row, and from nothing that was
    learnt.

    The pace is read off the factors, and they off the pace, so an error could go round and grow
    without end. Hence the pace comes only from the latest decodes, and a factor that is known is
    revised only on a switch up from a smaller size: none depends on itself.
    """

    def __init__(self) -> None:
        self.switch = 0.0
        self.last_size = 0
        self._decoded_size = 0  # as `last_size`, but a prefill leaves it
        self._pace = 1.0
        self._paces: deque[float] = deque(maxlen=_PACE_SAMPLES)  # since the size last changed
        self._samples: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._factors: dict[int, float] = {}
        self._curve: tuple[list[int], list[float]] = [], []
        self._switches: deque[float] = deque(maxlen=_SWITCH_SAMPLES)
        self._after_switch: float | None = None  # what the last decode took, if it was a switch
        self._sizes_of_epoch: set[int] = set()
        self._n_decodes = 0

    def __bool__(self) -> bool:
        return bool(self._factors)

    def of(self, n_tokens: int) -> float:
        """The seconds without a switch."""
        if (factor := self._factors.get(n_tokens)) is None:
            sizes, factors = self._curve
            beyond = max(0.0, n_tokens / sizes[-1] - 1)
            factor = float(np.interp(n_tokens, sizes, factors)) * (1 + _HOPED_COST * beyond)
        return self._pace * factor if n_tokens else 0.0

    def note(self, n_tokens: int, seconds: float) -> None:
        is_switch = n_tokens != self.last_size
        if not is_switch and self._after_switch is not None:
            self._switches.append(self._after_switch - seconds)
            self.switch = max(0.0, statistics.median_low(self._switches))
        self.last_size = n_tokens
        self._after_switch = seconds if is_switch else None

        if is_switch:
            seconds = max(seconds - self.switch, seconds / 4)
        if n_tokens != self._decoded_size:
            self._paces.clear()
        if n_tokens > self._decoded_size or len(self._samples[n_tokens]) <= 2:
            self._add_sample(n_tokens, seconds)
        else:
            self._paces.append(seconds / self._factors[n_tokens])
            self._pace = statistics.median_low(self._paces)
        self._decoded_size = n_tokens

        self._sizes_of_epoch.add(n_tokens)
        self._n_decodes += 1
        if self._n_decodes % _EPOCH == 0:
            self._start_epoch()

    def note_prefill(self) -> None:
        """The decode after a prefill is a switch, whatever its size."""
        self.last_size = 0

    def _add_sample(self, n_tokens: int, seconds: float) -> None:
        samples = self._samples[n_tokens]
        samples.append(seconds / self._pace)
        if len(samples) > 1:  # the first decode of a size may also allocate
            self._factors[n_tokens] = statistics.median_low(samples)
            sizes = sorted(self._factors)
            self._curve = sizes, [self._factors[size] for size in sizes]

    def _start_epoch(self) -> None:
        """Keep only the sizes in use, in today's seconds, so that no error adds up for long."""
        kept = {
            size: [factor * self._pace for factor in self._samples[size]]
            for size in self._sizes_of_epoch
        }
        self._pace = 1.0
        self._paces.clear()
        self._samples.clear()
        self._factors.clear()
        self._sizes_of_epoch.clear()
        for size, samples in kept.items():
            for seconds in samples:
                self._add_sample(size, seconds)
