import numpy as np
import pytest

from edge.errors import HardwareError
from edge.rig.pi.binning import RawLayout, bin_raw_frame

BLACK = (4096, 4160, 4224, 4288)


def pack_padded_rows(samples, shift):
    words = np.pad(samples << shift, ((0, 0), (0, 4)), constant_values=0xFFFF)
    return words.astype("<u2").view(np.uint8)


@pytest.mark.parametrize(
    ("name", "bits", "size", "side", "bins", "red_at", "blue_at"),
    [
        # Enrolled devices depend on these bin sizes and shapes.
        ("SBGGR12", 12, (2028, 1520), 16, (95, 126), (1, 1), (0, 0)),
        ("SGRBG16", 12, (2028, 1520), 16, (95, 126), (0, 1), (1, 0)),
        ("SGBRG12", 12, (4056, 3040), 32, (95, 126), (1, 0), (0, 1)),
        ("SRGGB16", 12, (4056, 3040), 32, (95, 126), (0, 0), (1, 1)),
        ("SBGGR10", 10, (1640, 1232), 12, (102, 136), (1, 1), (0, 0)),
        ("SBGGR16", 10, (2304, 1296), 16, (81, 144), (1, 1), (0, 0)),
        ("SRGGB10", 10, (1456, 1088), 12, (90, 121), (0, 0), (1, 1)),
        # These sums do not fit 16 bits.
        ("SRGGB16", 16, (1920, 1080), 14, (77, 137), (0, 0), (1, 1)),
    ],
)
def test_each_bin_is_the_mean_of_its_pixels(name, bits, size, side, bins, red_at, blue_at):
    full = 2**bits - 1
    samples = np.random.default_rng(0).integers(0, full + 1, size[::-1], np.uint16)
    samples[:64, :64] = full
    raw = pack_padded_rows(samples, int(name[-2:]) - bits)
    image, _ = bin_raw_frame(raw, RawLayout.from_format(name, bits, size), BLACK)

    def mean(row, column):
        (rows, columns), tiles = bins, side // 2
        plane = samples[row::2, column::2][: rows * tiles, : columns * tiles]
        return plane.reshape(rows, tiles, columns, tiles).mean(axis=(1, 3))

    green = (mean(red_at[0], blue_at[1]) + mean(blue_at[0], red_at[1])) / 2
    black = np.array([256, 262, 268])[:, None, None] * 2.0 ** (bits - 12)
    expected = (np.stack([mean(*red_at), green, mean(*blue_at)]) - black) / (full - black)
    np.testing.assert_allclose(image, expected, atol=1e-6)
    assert image.dtype == np.float32


@pytest.mark.parametrize(("bits", "high"), [(12, 4031), (10, 1007)])
def test_single_channel_clipping_is_counted(bits, high):
    samples = np.full((1520, 2028), high, np.uint16)
    samples[1::2, 1:1008:2] = high + 1
    layout = RawLayout.from_format("SBGGR16", bits, (2028, 1520))
    assert bin_raw_frame(pack_padded_rows(samples, 16 - bits), layout, BLACK)[1] == 1 / 8


@pytest.mark.parametrize(
    ("name", "bits"),
    [("SBGGR12_CSI2P", 12), ("BGGR_PISP_COMP1", 12), ("SBGGR10", 12), ("SBGGR8", 8), ("R10", 10)],
)
def test_other_formats_are_refused(name, bits):
    with pytest.raises(HardwareError, match=name):
        RawLayout.from_format(name, bits, (2028, 1520))
