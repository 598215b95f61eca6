"""The bytes of coded blocks, as docs/format.md gives them, and blocks that break its rules."""

import io
import math
import struct
import sys

import pytest
import torch
import zstandard

import gradwire as gw
from gradwire._format import codecs
from support.compare import assert_bit_equal

HEADER_SIZE = 64
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT32 = 6
INT32 = 3
ZSTD_PLANES = 8


def crc32c(data):
    state = 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = (state >> 1) ^ (0x82F63B78 * (state & 1))
    return struct.pack("<I", state ^ 0xFFFFFFFF)


def parts_of(blob):
    """The metadata and the data."""
    metadata_size, data_size = struct.unpack_from("<QQ", blob, 16)
    start = HEADER_SIZE + metadata_size
    return blob[HEADER_SIZE:start], blob[start : start + data_size]


def stored(x, codec):
    return parts_of(gw.dumps(x, graph=False, codec=codec))[1]


def number(value):
    assert 1 << 7 <= value < 1 << 14, "another length would move the metadata"
    return bytes([value & 0x7F | 0x80, value >> 7])


def message_with(data, codec, dtype=FLOAT32):
    """A message of 250 float32 elements with right checksums, whose block is `data`."""
    blob = gw.dumps(torch.ones(250))
    metadata, _ = parts_of(blob)
    raw_block = bytes([FLOAT32, 0]) + number(1000)
    assert metadata.count(raw_block) == 1
    code = codecs.number_of(codec) if isinstance(codec, str) else codec
    metadata = metadata.replace(raw_block, bytes([dtype, code]) + number(len(data)))
    header = blob[:24] + struct.pack("<Q", len(data)) + blob[32:56] + crc32c(metadata)
    return header + crc32c(header) + metadata + data + crc32c(data) + crc32c(crc32c(data))


def frame(size, **options):
    """A zstd frame that does not say how much it holds, and is at least 128 bytes long."""
    parameters = zstandard.ZstdCompressionParameters(write_content_size=False, **options)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return compressor.compress(bytes(range(200)) + bytes(size - 200)) + compressor.flush()


def test_the_bytes_of_sparse():
    x = torch.zeros(130)
    x[[0, 9, 129]] = torch.tensor([1.5, -0.0, 2])
    mask = b"\x01\x02" + bytes(14) + b"\x02" + bytes(15)
    assert stored(x, "sparse") == mask + struct.pack("<3f", 1.5, -0.0, 2)


def test_the_bytes_of_int8():
    x = torch.zeros(131)
    x[:6] = torch.tensor([-63, 0.25, 0.75, math.inf, -math.inf, math.nan])
    first = struct.pack("<f6b", 0.5, -126, 0, 2, 127, -127, -128) + bytes(122)
    assert stored(x, "int8") == first + struct.pack("<f", 2**-119 / 126) + bytes(3)


def test_the_bytes_of_the_casts_and_of_zstd_on_integers():
    x = torch.tensor([1.0, -2.0] * 50)
    assert stored(x, "fp16") == b"\x00\x3c\x00\xc0" * 50
    assert stored(x, "bf16") == b"\x80\x3f\x00\xc0" * 50
    assert zstandard.decompress(stored(x.int(), "zstd")) == x.int().numpy().tobytes()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("count", [5001, 65_536, 140_001])
def test_the_bytes_of_zstds_planes(dtype, count):
    x = torch.randn(count, dtype=dtype)
    expected = b""
    for chunk in x.split(65_536):
        halves = chunk.view(torch.int16).view(len(chunk), -1).int() & 0xFFFF
        halves[:, -1] = halves[:, -1] << 1 | halves[:, -1] >> 15
        expected += halves.short().view(torch.uint8).t().numpy().tobytes()
    reader = zstandard.ZstdDecompressor().stream_reader(stored(x, "zstd"), read_across_frames=True)
    assert reader.readall() == expected
    assert_bit_equal(gw.loads(gw.dumps(x, codec="zstd")), x)


@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 0.68), (torch.float32, 0.84)])
def test_planes_shrink_floats_that_never_repeat(dtype, share):
    x = torch.randn(200_000).to(dtype)
    assert len(gw.dumps(x, codec="zstd")) < share * x.nbytes


@pytest.mark.parametrize("count", [10_000, 300_000])
def test_floats_that_repeat_are_compressed_whole(count):
    for x in torch.randn(1000).repeat(count // 1000), torch.randn(4)[torch.randint(4, (count,))]:
        frames = x.split((1 << 20) // x.itemsize)  # A store reads a row by decoding one frame.
        whole = sum(len(zstandard.compress(each.numpy().tobytes(), 1)) for each in frames)
        assert len(stored(x, "zstd")) <= whole
        assert_bit_equal(gw.loads(gw.dumps(x, codec="zstd")), x)


def test_planes_may_share_a_frame_or_span_several():
    planes = bytes(range(250)) + bytes(500) + b"\x7f" * 250
    expected = (torch.arange(250, dtype=torch.int32) + 0x3F800000).view(torch.float32)
    for parts in [planes], [planes[:333], planes[333:]]:
        blob = message_with(b"".join(map(zstandard.compress, parts)), ZSTD_PLANES)
        assert_bit_equal(gw.loads(blob), expected)


def tiles_by_the_format(data, bits):
    """Finite elements, and which tiles are rotated."""
    hadamard = torch.tensor(
        [[(-1.0) ** (i & j).bit_count() for j in range(128)] for i in range(128)]
    )
    signs = torch.tensor([(-1.0) ** (i & i >> 1).bit_count() for i in range(128)])
    tiles, rotated = [], []
    for peak, top_of_step, place, packed in struct.iter_unpack(f"<fHB{16 * bits}s", data):
        (step,) = struct.unpack("<f", struct.pack("<I", top_of_step << 16))
        codes = torch.frombuffer(bytearray(packed), dtype=torch.int8)
        codes = (codes if bits == 8 else torch.cat([codes << 4 >> 4, codes >> 4])).float()
        rotated.append(place >= 128)
        tile = ((signs * (hadamard @ codes) if rotated[-1] else codes) * step).clamp(
            -abs(peak), abs(peak)
        )
        tile[place % 128] = peak
        tiles.append(tile)
    return torch.cat(tiles), rotated


@pytest.mark.parametrize("bits", [8, 4])
def test_the_bytes_of_tiles(bits):
    x = torch.cat([torch.randn(256) ** 5, torch.rand(128) + 1, torch.randn(5)])
    x[:256:50] = 100
    expected, rotated = tiles_by_the_format(stored(x, f"rot{bits}"), bits)
    assert rotated == [True, True, False, False]
    assert torch.equal(gw.loads(gw.dumps(x, graph=False, codec=f"rot{bits}")), expected[: len(x)])


def test_the_bytes_of_a_tile_that_is_not_finite():
    x = torch.zeros(128)
    x[[0, 1, 2, 3, 64, 65]] = torch.tensor([math.inf, math.nan, -9, 6.48, -math.inf, -2])
    assert stored(x, "rot4") == struct.pack("<f", -9) + b"\x80\xbf\x02\x97\xe8\x00\x06" + bytes(60)


def test_blocks_from_another_writer():
    x = torch.randn(250).relu()
    assert_bit_equal(gw.loads(message_with(stored(x, "sparse"), "sparse")), x)
    two_frames = gw.loads(message_with(frame(400) + frame(600), "zstd"))
    assert two_frames.view(torch.uint8)[400:600].tolist() == list(range(200))


FULL_MASK = b"\xff" * 31 + b"\x03"
MALFORMED = {
    "unknown codec": (bytes(1000), 9, FLOAT32, "unknown codec"),
    "cast of integers": (bytes(500), "fp16", INT32, "fp16 codec cannot store int32"),
    "part of an element": (bytes(500), "sparse", 10, "wrong size for its shape"),
    "short cast": (bytes(498), "bf16", FLOAT32, "cannot have 498 bytes"),
    "long int8": (bytes(259), "int8", FLOAT32, "cannot have 259 bytes"),
    "short rot8": (bytes(269), "rot8", FLOAT32, "cannot have 269 bytes"),
    "long rot4": (bytes(143), "rot4", FLOAT32, "cannot have 143 bytes"),
    "tiles of integers": (bytes(142), "rot4", INT32, "rot4 codec cannot store int32"),
    "planes of integers": (frame(1000), ZSTD_PLANES, INT32, "zstd-planes codec cannot store int32"),
    "planes that are not zstd": (bytes(200), ZSTD_PLANES, FLOAT32, "zstd block is not valid"),
    "short planes": (frame(999), ZSTD_PLANES, FLOAT32, "does not hold 1000 bytes"),
    "a bomb of planes": (frame(1 << 26), ZSTD_PLANES, FLOAT32, "does not hold 1000 bytes"),
    "sparse above its dense size": (bytes(1036), "sparse", FLOAT32, "cannot have 1036 bytes"),
    "too few values": (FULL_MASK + bytes(996), "sparse", FLOAT32, "calls for 1000 bytes"),
    "too many values": (bytes(132), "sparse", FLOAT32, "calls for 0 bytes"),
    "bit in the padding": (b"\xff" * 32 + bytes(1000), "sparse", FLOAT32, "past its last"),
    "not zstd": (bytes(200), "zstd", FLOAT32, "zstd block is not valid"),
    "short zstd": (frame(999), "zstd", FLOAT32, "does not hold 1000 bytes"),
    "zstd bomb": (frame(1 << 26), "zstd", FLOAT32, "does not hold 1000 bytes"),
    "zstd cut off": (frame(1000)[:-9], "zstd", FLOAT32, "zstd block"),
    "garbage after zstd": (frame(1000) + b"garbage", "zstd", FLOAT32, "zstd block"),
    "huge zstd window": (frame(1000, window_log=27), "zstd", FLOAT32, "too much memory"),
}


@pytest.mark.parametrize(("data", "codec", "dtype", "text"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_block_is_named(data, codec, dtype, text):
    blob = message_with(data, codec, dtype)
    for read in gw.loads, lambda blob: gw.load(io.BytesIO(blob)):
        with pytest.raises(gw.FormatError, match=text):
            read(blob)


@pytest.mark.parametrize("codec", codecs.NAMES[1:])
def test_damage_is_found_before_decoding(codec):
    blob = bytearray(gw.dumps(torch.randn(1000).relu(), graph=False, codec=codec))
    blob[-20] ^= 1
    with pytest.raises(gw.FormatError, match="checksum"):
        gw.loads(blob)


@pytest.mark.parametrize("codec", codecs.NAMES[1:])
def test_threads_give_the_same_bytes(codec):
    sent = [torch.randn(count).relu() for count in (5, 2_500_001, 900_000)]
    blob = gw.dumps(sent, graph=False, codec=codec)
    expected = gw.loads(blob)
    torch.set_num_threads(3)
    try:
        assert gw.dumps(sent, graph=False, codec=codec) == blob
        assert_bit_equal(gw.loads(blob), expected)
    finally:
        torch.set_num_threads(1)


def test_an_unknown_name_lists_the_codecs():
    with pytest.raises(ValueError, match=r"'sparse'.*'rot4', not 'gzip'"):
        gw.dumps(torch.ones(3), codec="gzip")


def test_zstd_names_its_package(monkeypatch):
    blob = gw.dumps(torch.zeros(1000), codec="zstd")
    monkeypatch.setitem(sys.modules, "zstandard", None)
    for call in lambda: gw.dumps(torch.ones(3), codec="zstd"), lambda: gw.loads(blob):
        with pytest.raises(gw.Error, match="pip install zstandard"):
            call()
