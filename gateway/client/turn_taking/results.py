"""The folder of a run's results, in which Full-Duplex-Bench's own scorers find what they read."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from duplex.timeline import RATE
from duplex_codecs.files import TimedAudio, read_media
from duplex_codecs.pcm import to_wav
from gateway.base.errors import UserError
from gateway.client.turn_taking.clips import INPUT, Source
from gateway.client.turn_taking.scores import ClipScore, judged_words, score
from gateway.models.word_timer import WordTimer
from gateway.recording.voice import AUDIO_RATE, Voice

OUTPUT = "output.wav"
# A clip that asks for an answer is followed by silence until this long after its label.
ANSWER_WITHIN_S = 5


class Results:
    def __init__(self, folder: Path, clips: Sequence[Source], word_model: str) -> None:
        """Everything that could be wrong with a clip is found now, before any is played."""
        self.folder, self._clips = folder, clips
        self.outputs = {clip.name: (folder / clip.name / OUTPUT, self._copy_input(clip)) for clip in clips}
        self._timer = WordTimer(word_model, AUDIO_RATE)
        for output, _ in self.outputs.values():  # An earlier run's must not pass for this one's.
            output.unlink(missing_ok=True)
            output.with_suffix(".json").unlink(missing_ok=True)

    def _copy_input(self, clip: Source) -> float:
        """Returns the seconds for which the model is listened to."""
        pcm = b"".join(_audio(clip.path, RATE))
        duration_s = len(pcm) / 2 / RATE
        if late := [label for label in clip.labels if label.start_s > duration_s + ANSWER_WITHIN_S]:
            raise UserError(
                f"{clip.label_file} has a label at {late[0].start_s:g}, but its clip lasts "
                f"{duration_s:.1f} s; give the times in seconds"
            )
        files = {INPUT: clip.path.read_bytes() if clip.path.suffix.lower() == ".wav" else to_wav(pcm, RATE)}
        (folder := self.folder / clip.name).mkdir(parents=True, exist_ok=True)
        if (folder / INPUT).exists() and (folder / INPUT).read_bytes() != files[INPUT]:
            raise UserError(f"{folder} holds another clip; choose another folder for --out")
        if clip.label_file:
            files[clip.label_file.name.lower()] = clip.label_file.read_text("utf-8-sig").encode()
        for name, content in files.items() if not folder.samefile(clip.path.parent) else ():
            (folder / name).write_bytes(content)
        asks = clip.labels and clip.task != "pause"
        return max(duration_s, clip.labels[0].end_s + ANSWER_WITHIN_S if asks else 0)

    def scores(self) -> Iterator[ClipScore]:
        """Of the clips whose sessions completed."""
        timer = self._timer
        for clip in self._clips:
            output, duration_s = self.outputs[clip.name]
            if not output.exists():
                continue
            with read_voice(clip.path) as user, read_voice(output) as model:
                user_speech, model_speech = (timer.speech(each.samples, each.end_s) for each in (user, model))
                words = timer.words(model.samples, model_speech)
            kept = words if clip.task == "overlap" else judged_words(clip, user_speech, words)
            chunks = [{"text": word.text, "timestamp": word[1:]} for word in kept]
            transcript = {"text": " ".join(word.text for word in kept), "chunks": chunks}
            output.with_suffix(".json").write_text(json.dumps(transcript))
            yield score(clip, duration_s, user_speech, model_speech, words)


@contextmanager
def read_voice(path: Path) -> Iterator[Voice]:
    with closing(Voice()) as voice:
        for pcm in _audio(path, AUDIO_RATE):
            voice.play(pcm, AUDIO_RATE)
        yield voice


def _audio(path: Path, rate: int) -> Iterator[bytes]:
    return (piece.pcm for piece in read_media(path, rate) if isinstance(piece, TimedAudio))
