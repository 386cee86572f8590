import numpy as np
import pytest

from calibration.signals.measurement import bin_pixels


@pytest.mark.parametrize(("bin_size", "mosaic_size"), [(1, 1), (3, 1), (2, 2), (6, 2)])
def test_binning_averages_each_mosaic_site(bin_size, mosaic_size):
    pixels = np.random.default_rng(bin_size).integers(0, 4096, (20, 27), np.uint16)
    means = bin_pixels(pixels, bin_size, mosaic_size)
    assert means.shape == (20 // bin_size, mosaic_size, 27 // bin_size, mosaic_size)
    for (row, site_row, column, site_column), mean in np.ndenumerate(means):
        block = pixels[row * bin_size :, column * bin_size :][:bin_size, :bin_size]
        assert mean == pytest.approx(
            block[site_row::mosaic_size, site_column::mosaic_size].mean(), rel=1e-6
        )
