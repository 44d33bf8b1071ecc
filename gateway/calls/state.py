"""All that a call knows, as one value. A move saves it whole, so no field can be left behind."""

from msgspec import Struct, field

from duplex.state import SessionState
from gateway.calls.intake import PendingInput
from gateway.calls.rights import Rights
from gateway.reporting.account import Account


class CallState(Struct, eq=False):
    account: Account
    session: SessionState
    rights: Rights = Rights()
    pending: PendingInput = field(default_factory=PendingInput)
    mcp_tokens: dict[str, str] = {}
    is_connected: bool = True  # A WebRTC call has its slot before its caller is known to get through.
    left_at: float | None = None  # On the session's clock, while the client is away.

    @property
    def is_admitted(self) -> bool:
        """Whether it has had a worker. Until then it is queued, and its session is blank."""
        return self.session.defaults is not None
