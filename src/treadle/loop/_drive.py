"""The loop itself: train until the host is next needed, run what is due, and repeat."""

import math
import time

import jax

from treadle.loop._cron import Cron
from treadle.loop._feeder import Feeder
from treadle.loop._signals import Signals
from treadle.parallel import gather
from treadle.step import steps_done

# About how much work is queued at once, and so how late a signal can be. Each dispatch costs the
# CPU back end a fresh scratch buffer, which shorter chunks do not repay.
_CHUNK_SECONDS = 0.5
_MAX_CHUNK_STEPS = 1024


def drive(feeder: Feeder, cron: Cron, signals: Signals) -> int:
    """Trains to the goal or a stop, and returns 0; or to a signal, and returns its number."""
    seconds_per_step, alone = math.inf, jax.process_count() == 1
    while not (feeder.done or cron.stopped):
        step = steps_done(feeder.state)
        due_step, due_epoch, due_seconds = cron.horizon(step, feeder.epoch)
        seconds = min(_CHUNK_SECONDS, due_seconds)
        affordable = seconds / seconds_per_step + 1
        agreed = gather([max(1, int(min(affordable, _MAX_CHUNK_STEPS))), signals.received])
        if agreed[:, 1].any():
            return int(agreed[:, 1].max())
        started = time.perf_counter()

        def needed(deadline: float = started + seconds) -> bool:
            return alone and (bool(signals.received) or time.perf_counter() > deadline)

        rows = feeder.advance(min(due_step, step + int(agreed[0, 0])), due_epoch, needed)
        steps = range(step + 1, steps_done(feeder.state) + 1)
        seconds_per_step = (time.perf_counter() - started) / max(len(steps), 1)
        cron.record(rows, steps)
        (cron.finish if feeder.done else cron.run)(feeder.state, epoch=feeder.epoch)
    return int(gather([signals.received]).max())
