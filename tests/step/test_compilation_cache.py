import zlib

from treadle.step._compilation_cache import tidy

# A Zstandard frame (RFC 8878) of one raw block, and one of a repeated byte with a checksum.
RAW = b"\x28\xb5\x2f\xfd\x20\x05" + (5 << 3 | 1).to_bytes(3, "little") + b"hello"
REPEATED = b"\x28\xb5\x2f\xfd\x24\x09" + (9 << 3 | 3).to_bytes(3, "little") + b"x" + b"csum"


def test_cut_entries_are_dropped_and_whole_ones_kept(tmp_path):
    whole = {"zlib": zlib.compress(b"program" * 9), "raw": RAW, "repeated": REPEATED}
    for name, entry in whole.items():
        for length in range(len(entry)):
            (tmp_path / f"{name}{length}-cache").write_bytes(entry[:length])
        (tmp_path / f"{name}-cache").write_bytes(entry)
    tidy(tmp_path)
    assert {path.name for path in tmp_path.glob("*-cache")} == {f"{n}-cache" for n in whole}
