"""The readers that a user of tf.data, PyTorch or Grain has to write for these formats."""

import struct
from pathlib import Path


def photo_files(folder: Path) -> tuple[list[str], list[int]]:
    files = sorted(folder.glob("*/*.jpg"))
    classes = sorted({file.parent.name for file in files})
    return [str(file) for file in files], [classes.index(file.parent.name) for file in files]


def lmdb_records(folder: Path) -> list[tuple[bytes, int]]:
    """Every PNG and its label. It relies on the exact bytes of `prepare.py`, to the peers' gain."""
    import lmdb

    with lmdb.open(str(folder), readonly=True, lock=False) as database, database.begin() as read:
        return [(value[value.index(b"\x89PNG") : -9], value[-1]) for _, value in read.cursor()]


class TFRecords:
    """Each JPEG and its label, with no check of the CRCs."""

    def __init__(self, folder: Path) -> None:
        self.spans = []
        for file in sorted(folder.glob("*.tfrec")):
            with file.open("rb") as stream:
                while header := stream.read(12):
                    (size,) = struct.unpack_from("<Q", header)
                    self.spans.append((file, stream.tell(), size))
                    stream.seek(size + 4, 1)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        file, offset, size = self.spans[index]
        with file.open("rb") as stream:
            stream.seek(offset)
            record = stream.read(size)
        return record[record.index(b"\xff\xd8\xff") : record.rindex(b"\xff\xd9") + 2], record[-1]
