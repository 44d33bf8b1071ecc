"""The checks and edits that offers, answers and trickled candidates get."""

import re
from collections.abc import Callable

from aiortc import RTCIceCandidate
from aiortc.sdp import candidate_from_sdp

from duplex.errors import CallError

MAX_SDP_BYTES = 64 << 10
MAX_CANDIDATES = 64
MAX_MEDIA_SECTIONS = 3
# Every frame must be decoded, although only a few a second are used. Browsers obey this, but not `max-fr`.
VIDEO_KBITS = 600


def checked_offer(sdp: str) -> str:
    if len(sdp) > MAX_SDP_BYTES:
        raise CallError("body_too_large", f"an offer may hold at most {MAX_SDP_BYTES} bytes")
    lines = [line.strip() for line in sdp.splitlines() if line.strip()]
    kinds = [line[2:].partition(" ")[0] for line in lines if line.startswith("m=")]
    if not lines or lines[0] != "v=0":
        raise CallError("invalid_offer", "the body is not an SDP offer")
    if "audio" not in kinds or "opus/48000" not in sdp.lower():
        raise CallError("invalid_offer", "the offer needs an audio section with Opus")
    if len(kinds) > MAX_MEDIA_SECTIONS or len(set(kinds)) < len(kinds):
        raise CallError("invalid_offer", "the offer may have one audio, one video and one data section")
    if len({line for line in lines if line.startswith("a=candidate:")}) > MAX_CANDIDATES * len(kinds):
        raise CallError(
            "too_many_candidates", f"an offer may have at most {MAX_CANDIDATES} candidates per section"
        )
    offer = "\r\n".join([*lines, ""])
    candidates(offer)  # A bad one is refused before the call takes a slot.
    return offer


def with_candidates_in_reach(offer: str, can_reach: Callable[[str], bool]) -> str:
    """Also drops the end-of-candidates mark, so that the peer's own checks can still add an address."""
    kept = [
        line
        for line in offer.splitlines()
        if line != "a=end-of-candidates"
        and (not line.startswith("a=candidate:") or can_reach(_candidate(line).ip))
    ]
    return "\r\n".join([*kept, ""])


def ice_names(sdp: str) -> set[str]:
    return set(re.findall(r"^a=ice-ufrag:(\S+)", sdp, re.M))


def is_from_firefox(offer: str) -> bool:
    return "\no=mozilla" in offer


def with_less_video(answer: str) -> str:
    return re.sub(r"(m=video [^\r]*\r\nc=[^\r]*\r\n)", rf"\g<1>b=AS:{VIDEO_KBITS}\r\n", answer)


def with_error_correction(answer: str) -> str:
    """Asks the peer for Opus's in-band FEC."""
    return re.sub(r"a=rtpmap:(\d+) opus/[^\r]*\r\n", r"\g<0>a=fmtp:\1 useinbandfec=1\r\n", answer, flags=re.I)


def declines_video(offer: str, answer: str) -> bool:
    return bool(re.search(r"^m=video [1-9]", offer, re.M)) and "\nm=video 0 " in answer


def candidates(sdp: str) -> list[RTCIceCandidate]:
    """The candidates of an offer or of an RFC 8840 fragment."""
    found, mid = [], None
    for line in map(str.strip, sdp.splitlines()):
        if line.startswith("a=mid:"):
            mid = line.removeprefix("a=mid:")
        elif line.startswith("a=candidate:"):
            found.append(candidate := _candidate(line))
            candidate.sdpMid, candidate.sdpMLineIndex = mid, None if mid else 0
    return found


def _candidate(line: str) -> RTCIceCandidate:
    try:
        candidate = candidate_from_sdp(line.removeprefix("a=candidate:"))
    except (AssertionError, ValueError, IndexError) as error:
        raise CallError("invalid_candidate", f"cannot read the candidate {line[:200]!r}") from error
    if not 0 <= candidate.port < 65536:
        raise CallError("invalid_candidate", f"{candidate.port} is not a port")
    return candidate
