"""Follows every series through time, and measures each reading against what came before it.

This is robust exponential smoothing in the manner of Holt and Winters: a level, a daily profile on
top of it, and a weekly profile on top of both. Stored detectors depend on the constants and on
the layout of the states, so a change needs a new format.
"""

import math
from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import inline_ir, kernel
from optworkers._util.arrays import Flags, Floats, Ints

DAY = 86_400.0  # all times are in seconds
CYCLES = ("no cycle", "a daily cycle", "a weekly cycle")
PROFILE_DAYS = 9  # a profile has a day, a week, and the mean deviation at each time of day

_LEVEL_DAYS, _DAILY_DAYS, _WEEKLY_WEEKS, _VARIANCE_DAYS = 2, 5, 4, 28  # how long each remembers
_SHORT_MEAN_READINGS = 6
_WARM_UP_DAYS = 4
_FEWEST_READINGS = 8
_CYCLE_GAIN = 0.9  # a cycle counts if it leaves at most this share of the squared error
_OUTLIER, _LONE_OUTLIER = 3.0, 10.0  # in scales; no more than this is learnt of a deviation
_MOST_COMMON_MOVE = 4.0  # in scales; a greater move is odd even if all series make it
_FEWEST_PEERS = 3
_LONGEST_REST_DAYS = 3  # a series that begins with a long weekend is not yet frozen
_PEER_READINGS = 32  # at least; the latest ones tell whose runs count as usual
_LEAST_STEP = 3.5  # in scales; so a flag or a setting that moves one notch is odd, but not grave

STATE = np.dtype(
    [
        ("time", "f8"),  # of the last reading
        ("value", "f8"),
        ("count", "f8"),  # of the readings learnt from
        ("level", "f8"),
        ("errors", "f8", 3),  # the mean squared error of the forecast with each of the CYCLES
        ("variances", "f8", 3),  # of the deviation, its jump and its short mean
        ("resolution", "f8"),  # the least step between two readings; 0 until there is one
        ("deviation", "f8"),  # the last one
        ("short_mean", "f8"),
        ("on_last", "f8", 2),  # the two moments of a regression on the last deviation
        ("on_peers", "f8", 2),  # and of one on the common move of all series
        ("outliers", "f8"),  # readings in a row that were outliers,
        ("calm", "f8"),  # that moved far less than the variance says,
        ("repeats", "f8"),  # and that were equal
        ("usual", "f8", 2),  # the longest usual run of equal readings, and the runs seen
    ]
)
ARRIVALS = np.dtype([("time", "f8"), ("silence", "f8"), ("usual", "f8", 2)])  # likewise, of gaps


class Pace(NamedTuple):
    spacing: float
    slots: int  # into which a profile divides the day
    day: float  # the readings that count as a day in how long things are remembered

    @classmethod
    def of(cls, spacing: float) -> "Pace":
        per_day = DAY / spacing
        return cls(spacing, min(max(round(per_day), 1), 288), min(max(per_day, 12.0), 1440.0))


class Readings(NamedTuple):
    """Sorted by time, then by series."""

    series: Ints
    times: Floats
    local_times: Floats
    is_blank: Flags  # a row with no number in it
    is_zero: Flags  # one with no number but 0


class Evidence(NamedTuple):
    """For each reading. The first four are in standard deviations."""

    deviation: Floats
    jump: Floats
    shift: Floats
    frozen: Floats
    expected: Floats
    expected_next: Floats  # given the reading before, too


@kernel
def follow(
    rows: Ints,
    readings: Readings,
    values: Floats,
    pace: Pace,
    states: np.ndarray,
    profiles: Floats,
    found: Evidence,
) -> None:
    """Fill in the evidence of these rows, and bring each series' state and profile up to date."""
    series, times, local_times, _, is_zero = readings
    moves, common = np.empty(len(states)), np.empty(len(states))  # in scales, by series
    ranked, unknown, stop = np.empty(len(states)), np.empty(0), 0
    while stop < len(rows):
        start, time, reporting = stop, times[rows[stop]], 0
        while stop < len(rows) and times[rows[stop]] == time:
            row, its = rows[stop], series[rows[stop]]
            state, profile = states[its], profiles[its]
            _restart_if_stale(state, profile, time, values[row], pace)
            cycle = cycle_of(state)
            found.expected[row] = _forecasts(state, profile, _slot(local_times[row], pace))[cycle]
            if stop == start or series[rows[stop - 1]] != its:
                moves[its] = np.nan
                if state.errors[cycle] > 0:
                    error = values[row] - found.expected[row]
                    moves[its] = ranked[reporting] = error / math.sqrt(state.errors[cycle])
                    reporting += 1
            stop += 1
        if reporting > _FEWEST_PEERS:
            ranked[:reporting].sort()
        usual_runs = unknown
        for row in rows[start:stop]:
            its, state, value = series[row], states[series[row]], values[row]
            # What has only ever been 0 in a working device is not in use, like an absent heater.
            if value == state.value and (state.resolution or value or is_zero[row]):
                if not state.resolution and state.repeats > _LONGEST_REST_DAYS * pace.day:
                    if not len(usual_runs):  # it has never moved, so it is held to the others'
                        peers = rows[max(0, min(start, stop - _PEER_READINGS)) : stop]
                        usual_runs = _median_usual(states, series, peers)
                    state.usual[0], state.usual[1] = usual_runs[0], usual_runs[1]
                found.frozen[row] = min(5 * _doublings(state.usual, state.repeats + 1), 24.0)
            common[its] = _median_of_others(ranked[:reporting], moves[its])
            _measure(state, value, common[its], pace, found, row)
        for row in rows[start:stop]:
            state, profile, value = states[series[row]], profiles[series[row]], values[row]
            if state.time == time:  # a repeated time is learnt from once
                continue
            if not found.frozen[row]:
                slot, expected = _slot(local_times[row], pace), found.expected[row]
                _learn_spread(state, value, value - expected, pace)
                _learn_forecast(state, profile, slot, value, expected, common[series[row]], pace)
            if state.repeats and value != state.value:
                _note_length(state.usual, state.repeats)
                state.repeats, state.resolution = 0, _resolution(state, value)
            state.time, state.value, state.repeats = time, value, state.repeats + 1


@kernel
def find_silences(
    rows: Ints,
    readings: Readings,
    spacing: float,
    arrivals: np.ndarray,
    evidence: Floats,
    gaps: Floats,
) -> Floats:
    """Fill in the gap before each row, and its evidence. Returns that of each series' last gap.

    A stretch in which none of several series reports is a gap in the table, and does not count.
    """
    clock, known = 0.0, len(np.flatnonzero(arrivals["time"] > -np.inf))
    heard = -arrivals["silence"]
    for position, row in enumerate(rows):
        series, time = readings.series[row], readings.times[row]
        step = time - readings.times[rows[position - 1]] if position else spacing
        clock += min(step, spacing) if known > 1 else step
        arrival = arrivals[series]
        is_later = -np.inf < arrival.time < time
        if is_later:
            gaps[row] = time - arrival.time
            evidence[row] = _silence(arrival.usual, clock - heard[series])
        if readings.is_blank[row]:
            continue
        if is_later:
            _note_length(arrival.usual, clock - heard[series])
        known += arrival.time == -np.inf
        arrival.time, heard[series] = time, clock
    last = np.zeros(len(arrivals))
    for series, arrival in enumerate(arrivals):
        if arrival.time > -np.inf:
            arrival.silence = clock - heard[series]
            last[series] = _silence(arrival.usual, arrival.silence)
    return last


@kernel
def cycle_of(state: np.record) -> int:
    """The position in CYCLES of the simplest forecast that has not been clearly beaten."""
    cycle = 1 if state.errors[1] < _CYCLE_GAIN * state.errors[0] else 0
    return 2 if state.errors[2] < _CYCLE_GAIN * state.errors[cycle] else cycle


@kernel
def _median_usual(states: np.ndarray, series: Ints, rows: Ints) -> Floats:
    """Of the runs of these rows' series. Of two, the greater counts."""
    medians, ranked = np.empty(2), np.empty(len(rows))
    for which in range(2):
        for place, row in enumerate(rows):
            ranked[place] = states[series[row]].usual[which]
        ranked.sort()
        medians[which] = ranked[len(rows) // 2]
    return medians


@inline_ir
def _median_of_others(ranked: Floats, own: float) -> float:
    """The common move of the other series; NaN if they are too few."""
    if len(ranked) <= _FEWEST_PEERS or np.isnan(own):
        return np.nan
    lower, upper = len(ranked) // 2 - 1, (len(ranked) - 1) // 2
    middle = ranked[lower + int(own <= ranked[lower])] + ranked[upper + int(own <= ranked[upper])]
    return _clip(middle / 2, _MOST_COMMON_MOVE)


@inline_ir
def _slot(local_time: float, pace: Pace) -> int:
    """In the week. Slots begin off any round time, or jitter would move readings between them."""
    return math.floor(local_time * pace.slots / DAY + 0.45) % (7 * pace.slots)


@inline_ir
def _forecasts(state: np.record, profile: Floats, slot: int) -> tuple[float, float, float]:
    slots = len(profile) // PROFILE_DAYS
    daily = state.level + profile[slot % slots]
    return state.level, daily, daily + profile[slots + slot]


@kernel
def _restart_if_stale(
    state: np.record, profile: Floats, time: float, value: float, pace: Pace
) -> None:
    if state.calm > max(pace.day, state.count / 2):  # a wild first reading has spoilt everything
        profile[:], state.variances[:], state.calm, state.count = 0.0, 0.0, 0, 0
    if time - state.time > max(7 * DAY, 50 * pace.spacing):  # the profiles may still be right
        state.count = 0
    if not state.count:
        state.level, state.deviation, state.short_mean, state.errors[:] = value, 0.0, 0.0, 0.0


@kernel
def _measure(
    state: np.record, value: float, common: float, pace: Pace, found: Evidence, row: int
) -> None:
    cycle = cycle_of(state)
    maturity = min(1.0, state.count / (_WARM_UP_DAYS * min(pace.day, 288)))
    trust = math.sqrt(maturity)
    if not np.isnan(common):
        found.expected[row] += _slope(state.on_peers) * common * math.sqrt(state.errors[cycle])
    elif state.errors[cycle] > state.variances[0]:  # the scales count on the others' help
        trust *= math.sqrt(state.variances[0] / state.errors[cycle])
    deviation = value - found.expected[row]
    jump, short_mean = _jump_and_short_mean(state, deviation)
    found.expected_next[row] = value - jump
    if state.count < _FEWEST_READINGS:
        trust = 0.0
    elif cycle and state.count < 7 * pace.day:  # its first weekend may be yet to come
        trust *= 0.6
    # Both are capped by the deviation, so that the return to normal is no anomaly.
    jump, short_mean = _clip(jump, 1.5 * abs(deviation)), _clip(short_mean, abs(deviation))
    # A sample of n holds nothing beyond root n deviations, so young scales can tell no more.
    most = math.sqrt(state.count) if maturity < 1 else 1e6
    least = _resolution(state, value) / _LEAST_STEP
    found.deviation[row] = trust * _standardised(deviation, state.variances[0], least, most)
    found.shift[row] = trust * _standardised(short_mean, state.variances[2], least, most)
    trust *= 1.0 if cycle else 0.5  # a series with no cycle is often bursty, and its jumps say less
    found.jump[row] = trust * _standardised(jump, state.variances[1], least, most)
    if found.frozen[row]:  # that is the reason, and nothing has moved
        found.jump[row] = found.shift[row] = 0.0


@kernel
def _learn_spread(state: np.record, value: float, deviation: float, pace: Pace) -> None:
    """A lone spike widens the scales more than each reading of a long fault does."""
    state.count += 1
    rate, reach = _variance_rate(state, pace), _reach(state, pace)
    state.outliers = state.outliers + 1 if abs(deviation) > reach else 0
    if value != state.value:
        is_calm = 100 * (value - state.value) ** 2 < state.variances[1]
        state.calm = state.calm + 1 if is_calm else 0
    limit = _OUTLIER + (_LONE_OUTLIER - _OUTLIER) / max(state.outliers, 1)
    jump, short_mean = _jump_and_short_mean(state, deviation)
    bound = abs(deviation) + reach  # so that a wild reading has no echo
    jump, state.short_mean = _clip(jump, bound), _clip(short_mean, bound)
    for which, each in enumerate((deviation, jump, state.short_mean)):
        variance = state.variances[which]
        square = min(each**2, limit**2 * variance) if variance else each**2
        state.variances[which] += rate * (square - variance)
    _regress(state.on_last, _clip(state.deviation, reach), _clip(deviation, reach), rate)
    state.deviation = deviation


@kernel
def _learn_forecast(
    state: np.record,
    profile: Floats,
    slot: int,
    value: float,
    expected: float,
    common: float,
    pace: Pace,
) -> None:
    forecasts, cycle = _forecasts(state, profile, slot), cycle_of(state)
    rate = _variance_rate(state, pace)
    if not state.outliers and state.errors[cycle] > 0 and not np.isnan(common):
        move = (value - forecasts[cycle]) / math.sqrt(state.errors[cycle])
        _regress(state.on_peers, common, _clip(move, _MOST_COMMON_MOVE), rate)
    in_day, in_week = slot % pace.slots, pace.slots + slot
    share = min(1.0, pace.spacing * pace.slots / DAY)  # of its slot
    # An outlier is learnt only as far as it has come back at this time of day.
    recurring = 8 * pace.slots + in_day
    reach = max(_reach(state, pace), profile[recurring] * np.sign(value - expected))
    profile[recurring] += share / _DAILY_DAYS * (value - expected - profile[recurring])
    if abs(value - expected) > reach:  # the farther out, the less
        value = expected + reach**2 / (value - expected)
    for which, forecast in enumerate(forecasts):
        state.errors[which] += rate * ((value - forecast) ** 2 - state.errors[which])
    days = (state.count - 1) * pace.spacing // DAY
    state.level += (value - forecasts[0]) * _rate(state.count, _LEVEL_DAYS * pace.day)
    profile[in_day] += (value - forecasts[1]) * share * _rate(1 + days, _DAILY_DAYS)
    if days:
        profile[in_week] += (value - forecasts[2]) * share * _rate(1 + days // 7, _WEEKLY_WEEKS)


@inline_ir
def _jump_and_short_mean(state: np.record, deviation: float) -> tuple[float, float]:
    jump = deviation - _slope(state.on_last) * state.deviation
    return jump, state.short_mean + (deviation - state.short_mean) / _SHORT_MEAN_READINGS


@inline_ir
def _rate(count: float, memory: float) -> float:
    """That of a plain mean at first, and of an exponential one once the memory is full."""
    return 1 / min(count, memory)


@inline_ir
def _variance_rate(state: np.record, pace: Pace) -> float:
    """The first forecasts are poor, so their errors are forgotten sooner than a mean would."""
    return _rate(
        max(1 + (state.count - 1) / 3, state.count - 10 * pace.day), _VARIANCE_DAYS * pace.day
    )


@inline_ir
def _reach(state: np.record, pace: Pace) -> float:
    scales = _OUTLIER if state.count > pace.day else _LONE_OUTLIER
    return scales * math.sqrt(state.variances[0]) if state.variances[0] else np.inf


@inline_ir
def _resolution(state: np.record, value: float) -> float:
    step = abs(value - state.value) if state.repeats else 0.0
    return min(step, state.resolution) if step and state.resolution else step + state.resolution


@inline_ir
def _standardised(value: float, variance: float, least_scale: float, most: float) -> float:
    scale = max(math.sqrt(variance), least_scale)
    return _clip(value / scale, most) if scale > 0 else 0.0


@inline_ir
def _regress(moments: Floats, x: float, y: float, rate: float) -> None:
    moments[0] += rate * (x * y - moments[0])
    moments[1] += rate * (x * x - moments[1])


@inline_ir
def _slope(moments: Floats) -> float:
    return min(max(moments[0] / moments[1], 0.0), 1.0) if moments[1] > 0 else 0.0


@inline_ir
def _note_length(usual: Floats, length: float) -> None:
    """The longest usual run or gap shrinks slowly. Once it is known, a fault can only double it."""
    longest, seen = usual[0], usual[1]
    usual[0] = max(0.998 * longest, length if seen < 20 else min(length, 2 * longest))
    usual[1] += 1


@inline_ir
def _doublings(usual: Floats, length: float) -> float:
    """From the longest usual run or gap to this one, with a margin while few have been seen."""
    longest, seen = usual[0], usual[1]
    if seen < _FEWEST_READINGS:  # a flag that changed once or twice is not frozen ever after
        return 0.0
    return math.log2(max(1.0, length / (longest * (1 + 50 / seen))))


@inline_ir
def _silence(usual: Floats, length: float) -> float:
    return 1.5 * _doublings(usual, length)


@inline_ir
def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)
