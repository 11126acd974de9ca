"""Random draws that depend only on the seed, the epoch and the example."""

import hashlib

import numpy as np


class Draws:
    """One generator, reseeded for each example: several times cheaper than a new one."""

    def __init__(self, seed: int, epoch: int) -> None:
        self._prefix = b"%d %d " % (seed, epoch)
        self._rng = np.random.Generator(np.random.PCG64(0))

    def of(self, index: int) -> np.random.Generator:
        """The start of an example's stream, valid until the next call."""
        bits = hashlib.blake2b(b"%s%d" % (self._prefix, index), digest_size=32).digest()
        self._rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": int.from_bytes(bits[:16]), "inc": int.from_bytes(bits[16:]) | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        return self._rng
