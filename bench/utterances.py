"""Synthetic speech for the turn-taking figures. The even entries of each list are for tuning."""

import re
from functools import cache

import numpy as np

from duplex_codecs.resample import resample
from gateway.models.cascade.piper import Voice

VOICES = ("en_US-john-medium", "en_US-ljspeech-medium", "en_GB-cori-high")
# The speaker hesitates at the bar.
HESITATIONS = """
I would like to know the name of the|largest city in Spain.
Can you tell me the|capital of Australia?
What is the difference between|a frog and a toad?
I was wondering whether|it will rain tomorrow.
Please give me a recipe for|tomato soup.
My brother lives in|a small town by the sea.
How long does it take to|boil an egg?
Could you explain|how a rainbow forms?
I need to buy|a present for my mother.
Tell me something about|the planet Mars.
Yesterday we went to the market and|bought some apples.
Which is bigger|a whale or an elephant?
I am looking for a|quiet place to work.
Do you know who|painted the Mona Lisa?
The thing I really want|is a long holiday.
How do you say|good morning in French?
Write me a short poem about|the winter.
I think the best way|is to take the train.
What happens if|you mix red and blue?
Help me choose|a name for my dog.
When I was a child|we lived on a farm.
Remind me to call|the dentist on Monday.
Where can I find|a good map of London?
I cannot remember the|title of that film.
We are planning a trip to|the north of Italy.
How many|legs does a spider have?
It looks nice but|it costs too much.
Give me three|reasons to learn music.
My favourite colour is|probably green.
I have been trying to fix|my old bicycle.
What would you do with|a million dollars?
Why does the|sky look blue?
The meeting starts at|half past nine.
She told me that|the shop was closed.
Is it better to|walk or to cycle?
Can you recommend|a book about history?
I stayed at home because|I had a cold.
Let us talk about your|plans for the summer.
If I leave now|will I catch the bus?
Please translate this|sentence into German.
""".strip().splitlines()
QUESTIONS = (
    """
What is the capital of France?|What colour is the shape?|How many days are in a week?|What do you see?
Who wrote Hamlet?|Is the sun a star?|Where do penguins live?|What is two plus two?|Can you hear me?
Tell me a joke.|How tall is a giraffe?|What is the largest ocean?
""".replace("\n", "|")
    .strip("|")
    .split("|")
)
# Each is followed by a pause of 0.8 s, and then by more.
DICTATIONS = [
    "My number is four one seven.",
    "The card number is five five two nine.",
    "It is two nine three.",
    "The code is B, seven, K.",
    "Write to anna dot miller.",
    "Call me on oh seven nine one.",
]
BACKCHANNELS = (
    """
Yeah.|Okay.|Right.|Uh-huh.|Mm-hmm.|I see.|Sure.|Yep.|Oh.|Wow.|Ha ha ha.|Got it.|Cool.|All right.|Oh, okay.
Yeah, yeah.|Nice.|Ahem.|Hmm.|Yes.
""".replace("\n", "|")
    .strip("|")
    .split("|")
)
INTERRUPTIONS = (
    """
Stop.|No.|Wait.|No, stop.|Hold on.|That is wrong.|What do you mean?|Be quiet.|Yeah, but why?|Okay, stop.
Say that again.|Not that one.|Slow down.|Enough.|Sorry, what?|Tell me about cats instead.|Hang on.|Why?
Right, and then what?|Skip that.
""".replace("\n", "|")
    .strip("|")
    .split("|")
)
SHORT_WORDS = re.findall(
    r"\S+",
    "Help! Fire! Tuesday. Careful! Seven. Mum! Later. Paris. Again. Blue. "
    "Ouch! Danger! Tomorrow. Twelve. Doctor! Left. Faster. Coffee. London. Both.",
)


@cache
def _voice(name):
    return Voice(name)


@cache
def say_untrimmed(text, voice):
    """At 16 kHz."""
    speaker = _voice(voice)
    return resample(speaker.speak(text, None), speaker.rate, 16_000)


@cache
def say(text, voice):
    """From the first loud sound to the last, for timing pauses. This clips a soft last consonant."""
    samples = np.frombuffer(say_untrimmed(text, voice), "<i2")
    loud = np.flatnonzero(np.abs(samples) > 400)
    return samples[loud[0] : loud[-1]].tobytes()


def half(entries, tuning):
    return [(text, voice) for text in entries[not tuning :: 2] for voice in VOICES]
