"""The calls of this process to which a client may return, over either transport."""

from duplex.errors import CallError
from gateway.access.credentials import Permit
from gateway.calls.call import Call
from gateway.calls.registry import CallRegistry
from gateway.dialects.base import Dialect
from gateway.transports.websocket.journal import Journal
from gateway.transports.websocket.resumable import ResumableSocket


class Resumables:
    def __init__(self, registry: CallRegistry) -> None:
        self.by_id: dict[str, ResumableSocket] = {}
        self._registry = registry

    def hold(self, call: Call, dialect: Dialect, journal: Journal | None = None) -> ResumableSocket:
        registry = self._registry
        held = ResumableSocket(
            call, dialect, lambda: registry.pool.has_queue(call.lease.ticket.group), journal
        )
        if held.journal:
            self.by_id[call.id] = held
            registry.spawn(self._forget(held))
        return held

    async def find(self, call_id: str, token: str, permit: Permit) -> ResumableSocket | None:
        """None if the call is not here."""
        # A gateway may have adopted a call after the sender gave up waiting, and must not keep its client.
        call = self._registry.calls.get(call_id)
        if call and call.lease.ticket.moves and not call.is_moving and await call.lease.is_superseded():
            call.end("moved")
        held = self.by_id.get(call_id) if await self._registry.settled(call_id) else None
        if held is None or held.journal is None or held.send_to_peer:  # A peer that is there keeps its call.
            return None
        if held.call.tenant.id != permit.tenant.id or not held.journal.honours(token):
            raise CallError("invalid_resume_token", "the resume token is wrong")
        return held

    async def _forget(self, held: ResumableSocket) -> None:
        await held.call.ended.wait()
        if self.by_id.get(held.call.id) is held:
            del self.by_id[held.call.id]
