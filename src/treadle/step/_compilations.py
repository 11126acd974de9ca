"""Counting compilations, and saying what caused each."""

import ctypes
import logging
import platform

from treadle._core import activity
from treadle._pytrees import PyTree, named_leaves
from treadle.step._scalars import Mode, debugging

_logger = logging.getLogger("treadle")
# A few shapes are ordinary: length buckets, or validation sets with their own batch sizes.
_WARN_AT = 16


class Compilations:
    """Each program notes itself here while it is traced, so a cached call costs nothing."""

    def __init__(self) -> None:
        self.reasons: list[str] = []
        self._latest: dict[str, dict[str, str]] = {}
        self._released = 0

    def release_memory(self) -> None:
        """After a program is dispatched, returns what compiling it left free to the system.

        glibc would keep that, hundreds of megabytes for a deep model, beside a step's own memory.
        """
        if self._released < len(self.reasons):
            self._released = len(self.reasons)
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)

    def note(self, program: str, batch: PyTree, mode: Mode = "as is") -> None:
        if debugging():
            return
        activity.new_program()
        leaves = named_leaves(batch).items()
        now = {path or "the batch": f"{x.dtype}{list(x.shape)}" for path, x in leaves}
        before, self._latest[program] = self._latest.get(program), now
        changes = [
            f"{name} is {now.get(name, 'absent')}, and was {before.get(name, 'absent')}"
            for name in {**now, **(before or {})}
            if before and now.get(name) != before.get(name)
        ]
        if mode == "masked":
            changes.append("the batch is padded, and the loss or a metric is a scalar")
        elif isinstance(mode, int):
            changes.append(
                f"{mode} rows are valid, and the loss or a metric is a scalar that cannot leave "
                "the others out (return a value per example to avoid this)"
            )
        if before is None:
            reason = f"Compiled {program}."
        else:
            why = "; ".join(changes[:4]) or "the function, the batch size or the state differs"
            reason = f"Compiled {program} again: {why}."
        self.reasons.append(reason)
        _logger.info("%s", reason)
        if len(self.reasons) == _WARN_AT:
            _logger.warning(
                "This is compilation %d of one Step. %s Pad batches to a few shapes. "
                "step.compilations lists every one.",
                _WARN_AT,
                reason,
            )
