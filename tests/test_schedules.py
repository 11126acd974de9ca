import numpy as np
import pytest

from treadle import TreadleError, schedules


def test_ramp_hold_decay_sets_a_rate_per_epoch():
    schedule = schedules.ramp_hold_decay(
        10, start=0.2, peak=1.0, floor=0.2, ramp_epochs=2, hold_epochs=1, decay=0.5
    )
    expected = np.repeat([0.2, 0.6, 1.0, 1.0, 0.6, 0.4], 10)
    np.testing.assert_allclose(schedule(np.arange(60)), expected, rtol=1e-6)


def test_warmup_cosine():
    schedule = schedules.warmup_cosine(10, peak=1.0, epochs=5, warmup_epochs=1, floor=0.2)
    rates = [schedule(step) for step in (0, 5, 10, 30, 50, 99)]
    assert rates == pytest.approx([0, 0.5, 1, 0.6, 0.2, 0.2], abs=1e-6)


def test_one_cycle_peaks_at_three_tenths_and_is_finite_however_short():
    rates = [float(schedules.one_cycle(10, peak=1.0, epochs=2)(step)) for step in range(21)]
    assert (rates[0], np.argmax(rates), rates[-1]) == pytest.approx((0.04, 6, 0), abs=1e-4)
    assert np.isfinite(schedules.one_cycle(1, peak=1.0, epochs=1)(0))


def test_a_warm_up_longer_than_the_run_is_refused():
    with pytest.raises(TreadleError, match="warmup_epochs"):
        schedules.warmup_cosine(10, peak=1.0, epochs=1, warmup_epochs=2)
