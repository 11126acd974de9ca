"""The loop itself: train until the host is next needed, run what is due, and repeat."""

import math
import time

from treadle.loop._cron import Cron
from treadle.loop._feeder import Feeder
from treadle.loop._signals import Signals
from treadle.parallel import gather
from treadle.step import steps_done

# About how much work is queued at once, and so how late a signal can be.
_CHUNK_SECONDS = 0.1
_MAX_CHUNK_STEPS = 256


def drive(feeder: Feeder, cron: Cron, signals: Signals) -> int:
    """Trains to the goal or a stop, and returns 0; or to a signal, and returns its number."""
    seconds_per_step = math.inf
    while not (feeder.done or cron.stopped):
        step = steps_done(feeder.state)
        due_step, due_epoch, due_seconds = cron.horizon(step, feeder.epoch)
        affordable = min(_CHUNK_SECONDS, due_seconds) / seconds_per_step + 1
        agreed = gather([max(1, int(min(affordable, _MAX_CHUNK_STEPS))), signals.received])
        if agreed[:, 1].any():
            return int(agreed[:, 1].max())
        started = time.perf_counter()
        rows = feeder.advance(min(due_step, step + int(agreed[0, 0])), due_epoch)
        steps = range(step + 1, steps_done(feeder.state) + 1)
        seconds_per_step = (time.perf_counter() - started) / max(len(steps), 1)
        cron.record(rows, steps)
        (cron.finish if feeder.done else cron.run)(feeder.state, epoch=feeder.epoch)
    return int(gather([signals.received]).max())
