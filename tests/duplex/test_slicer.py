from hypothesis import given
from hypothesis import strategies as st

from duplex import Slicer
from duplex.input.slicer import MAX_HELD_FRAMES
from tests.support.media import level, noise, pieces, silence

SECOND = 16_000
frame_times = st.lists(st.integers(0, 4 * SECOND - 1), max_size=60, unique=True).map(sorted)


def sliced(times, stack=5, seconds=4, chunk=SECOND, lead=0):
    """Each frame is its own time, and arrives `lead` samples before the audio that it falls in."""
    slicer, units, waiting = Slicer(stack), [], list(times)
    for piece in pieces(noise(seconds), 2 * chunk):
        while waiting and waiting[0] < slicer.position + chunk + lead:
            slicer.add_frame(waiting[0], waiting.pop(0))
        units += slicer.add_audio(piece)
    return units


def frames_of(unit):
    return [] if unit.base is None else [unit.base, *unit.cells]


def by_the_rules(times, stack):
    """The unit rules, with every frame at hand."""
    last_sent = -1
    for start in range(0, 4 * SECOND, SECOND):
        unsent = [at for at in times if last_sent < at < start + SECOND and start - at < SECOND]
        latest = [
            max((at for at in unsent if at <= start + i * SECOND // stack), default=None)
            for i in range(stack)
        ]
        if latest[0] is None and unsent:
            latest[0] = unsent[0]
        chosen = sorted({at for at in latest if at is not None})
        last_sent = max([last_sent, *chosen])
        yield chosen


@given(frame_times, st.integers(1, 10), st.integers(50, 3 * SECOND), st.integers(0, 2 * SECOND))
def test_any_chunking_gives_the_units_that_the_rules_describe(times, stack, chunk, lead):
    units = sliced(times, stack, chunk=chunk, lead=lead)
    assert [unit.pcm for unit in units] == pieces(noise(4), 2 * SECOND)
    assert [frames_of(unit) for unit in units] == list(by_the_rules(times, stack))


@given(
    st.lists(
        st.one_of(st.integers(1, 20_000), st.sampled_from(["frame", "frame", "cut", "snapshot"])), max_size=80
    )
)
def test_no_frame_is_in_two_units_and_no_sample_is_lost_wherever_units_are_cut(steps):
    slicer, units = Slicer(), []
    for number, step in enumerate([*steps, "cut"]):
        if step == "frame":
            slicer.add_frame(number)
        elif isinstance(step, int):
            units += slicer.add_audio(bytes(2 * step))
        else:
            units += slicer.cut(pad=False) + (slicer.snapshot() if step == "snapshot" else [])
    sent = [frame for unit in units for frame in frames_of(unit)]
    assert sent == sorted(set(sent))
    assert sum(len(unit.pcm) for unit in units) == 2 * slicer.position
    assert [unit.index for unit in units] == list(range(len(units)))


def test_the_first_frame_goes_with_unit_zero():
    assert [unit.base for unit in sliced([0], chunk=3200)] == [0, None, None, None]


def test_unit_k_has_frame_k_for_600_units():
    slicer = Slicer()
    for k in range(600):
        for slot in range(5):
            slicer.add_frame((k, slot))
            units = slicer.add_audio(level(k, 0.2))
        (unit,) = units
        assert (unit.pcm, frames_of(unit)) == (level(k), [(k, slot) for slot in range(5)])
    assert slicer.snapshot() == []


def test_a_stale_frame_is_no_base():
    slicer = Slicer()
    slicer.add_audio(silence(3))
    slicer.add_frame("late", at=2 * SECOND)
    assert slicer.add_audio(silence(1))[0].base is None


def test_a_ready_made_pair_is_not_tiled_again():
    slicer = Slicer()
    slicer.add_frame("single")
    slicer.add_audio(silence(0.8))
    slicer.add_frame("base", composite="tiled")
    (unit,) = slicer.add_audio(silence(0.2))
    assert (unit.base, unit.cells, unit.composite) == ("base", (), "tiled")


def test_a_cut_pads_the_unit_and_the_next_starts_there():
    slicer = Slicer()
    slicer.add_audio(level(7, 0.4))
    assert slicer.cut()[0].pcm == level(7, 0.4) + silence(0.6)
    assert slicer.cut() == []
    assert slicer.add_audio(silence(1))[0].start == 6400


def test_thirty_frames_a_second_are_not_hoarded():
    slicer = Slicer()
    for _ in range(30 * 300):
        slicer.add_frame(object())
        slicer.add_audio(silence(1 / 30))
        assert len(slicer._frames) <= 7


def test_frames_far_ahead_of_the_audio_are_bounded():
    slicer = Slicer()
    fitted = [slicer.add_frame(number, at=SECOND + number) for number in range(MAX_HELD_FRAMES + 1)]
    assert fitted == [True] * MAX_HELD_FRAMES + [False]


@given(frame_times, st.sampled_from([320, 1280, 4000, 7000]), st.integers(50, 2 * SECOND))
def test_a_shorter_step_cuts_the_same_sound_and_keeps_each_seconds_frames(times, step, chunk):
    slicer, units, sound = Slicer(step=step), [], noise(4.5)
    for at in times:
        slicer.add_frame(at, at)
    for piece in pieces(sound, 2 * chunk):
        units += slicer.add_audio(piece)
    assert [unit.pcm for unit in units] == pieces(sound, 2 * step)[: len(sound) // (2 * step)]
    assert [frames_of(unit) for unit in units if unit.closes_second] == list(by_the_rules(times, 5))
    assert not any(unit.base is not None for unit in units if not unit.closes_second)
