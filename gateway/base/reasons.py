"""Every reason for which a call ends or a request is refused.

The metrics and the manual follow these tables.
"""

from typing import NamedTuple

NORMAL, POLICY_VIOLATION, SERVER_ERROR, RESTARTING, TRY_AGAIN = 1000, 1008, 1011, 1012, 1013


class Reason(NamedTuple):
    close_code: int  # Of the WebSocket.
    status: int  # Over HTTP, for a call that is refused before it starts.
    message: str


END_REASONS = {
    "client_closed": Reason(NORMAL, 400, "the client closed the session"),
    "hung_up": Reason(NORMAL, 400, "the client hung up"),
    "connection_lost": Reason(NORMAL, 400, "the connection to the client was lost"),
    "connect_timeout": Reason(NORMAL, 400, "WebRTC did not connect in time"),
    "refused": Reason(NORMAL, 400, "the WebRTC offer could not be answered"),
    "resync_required": Reason(
        POLICY_VIOLATION, 400, "the events that a resuming client missed are no longer kept"
    ),
    "idle_timeout": Reason(NORMAL, 400, "the client sent nothing for too long"),
    "max_duration": Reason(NORMAL, 400, "the call reached its time limit"),
    "server_shutdown": Reason(NORMAL, 400, "the gateway was shut down"),
    "moved": Reason(RESTARTING, 503, "the call goes on at another gateway; resume it or join it again"),
    "queue_full": Reason(TRY_AGAIN, 429, "every slot is taken and the queue is full; try again later"),
    "queue_timeout": Reason(TRY_AGAIN, 503, "no slot came free in time"),
    "too_many_calls": Reason(TRY_AGAIN, 429, "this key has reached its limit of calls at once"),
    "worker_busy": Reason(TRY_AGAIN, 503, "no worker would take the call"),
    "server_draining": Reason(TRY_AGAIN, 503, "this gateway is shutting down; connect again"),
    "store_unavailable": Reason(
        TRY_AGAIN, 503, "the store of slots is down or starting, so no new call is admitted; try again"
    ),
    "model_not_found": Reason(SERVER_ERROR, 404, "no worker has the model that was asked for"),
    "invalid_value": Reason(SERVER_ERROR, 400, "the model refused one of the call's settings"),
    "slow_client": Reason(SERVER_ERROR, 400, "the client is not reading what it is sent"),
    "rate_limit_exceeded": Reason(SERVER_ERROR, 429, "a WebRTC client sent faster than can be handled"),
    "reply_too_long": Reason(SERVER_ERROR, 500, "the model is too far ahead of playback"),
    "worker_failed": Reason(SERVER_ERROR, 500, "the call lost one worker after another"),
    "worker_unavailable": Reason(SERVER_ERROR, 503, "the worker was lost, and none came back in time"),
    "worker_overloaded": Reason(SERVER_ERROR, 503, "the model is too far behind the call"),
    "model_error": Reason(SERVER_ERROR, 500, "the model raised an exception"),
    "invalid_model_output": Reason(SERVER_ERROR, 500, "the model yielded what its contract does not allow"),
    "bad_request": Reason(SERVER_ERROR, 500, "the worker could not read the gateway's message"),
    "upstream_refused": Reason(SERVER_ERROR, 502, "the model server refused the call"),
    "upstream_timeout": Reason(SERVER_ERROR, 504, "the model server did not answer in time"),
    "upstream_malformed": Reason(SERVER_ERROR, 502, "the model server sent a malformed message"),
    "upstream_unreachable": Reason(SERVER_ERROR, 502, "the model server was lost"),
    "internal_error": Reason(SERVER_ERROR, 500, "the gateway failed; its log has the details"),
}
# A model may end a call with a code of its own.
OTHER = Reason(SERVER_ERROR, 400, "the model ended the call")

# Refusals of a request that is not a call yet. Any that is not listed is a 400.
_REQUEST_STATUSES = {
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "call_not_found": 404,
    "path_not_found": 404,
    "request_timeout": 408,
    "body_too_large": 413,
    "unsupported_media_type": 415,
    "ice_restart_unsupported": 422,
    "no_free_port": 503,
}


def reason_for(code: str) -> Reason:
    return END_REASONS.get(code, OTHER)


def http_status(code: str) -> int:
    return _REQUEST_STATUSES.get(code) or reason_for(code).status
