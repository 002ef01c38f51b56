"""The service's methods, who may call each, and how a refusal travels."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from grpc import StatusCode

from guard.errors import CoordinatorUnavailable, GuardError, RunTaken, UsageError
from guard.records import Directive, Record
from guard.wire import messages

SERVICE = "guard.v1.Coordinator"

Role = Literal["agent", "operator"]
Request = TypeVar("Request", bound=Record)
Reply = TypeVar("Reply", bound=Record)


@dataclass(frozen=True)
class Method(Generic[Request, Reply]):
    """One RPC: its messages, and the role that may call it."""

    name: str
    request: type[Request]
    reply: type[Reply]
    role: Role

    @property
    def path(self) -> str:
        return f"/{SERVICE}/{self.name}"


REGISTER = Method("Register", messages.RegisterRequest, messages.RegisterReply, "agent")
SYNC = Method("Sync", messages.SyncRequest, messages.SyncReply, "agent")
DECIDE = Method("Decide", messages.DecideRequest, Directive, "agent")
SUPERVISE = Method("Supervise", messages.SuperviseRequest, messages.SuperviseReply, "agent")
STATUS = Method("Status", messages.RunQuery, messages.StatusReply, "operator")
PLACE_ORDER = Method("PlaceOrder", messages.OrderRequest, messages.Order, "operator")
READ_HISTORY = Method("ReadHistory", messages.RunQuery, messages.History, "operator")


class Refused(GuardError):
    """The coordinator said no, and asking again will not change that."""

    code = StatusCode.FAILED_PRECONDITION


class NameTaken(Refused, RunTaken):
    """Another live job has the run."""

    code = StatusCode.ALREADY_EXISTS


class Fenced(Refused, RunTaken):
    """The caller belongs to an attempt or a job that has been replaced."""

    code = StatusCode.ABORTED


class OverLimit(Refused):
    """The request is beyond one of the limits."""

    code = StatusCode.RESOURCE_EXHAUSTED


class BadToken(Refused):
    """The token is missing or wrong."""

    code = StatusCode.UNAUTHENTICATED


class WrongRole(Refused):
    """The token is the other role's, or the caller is another account."""

    code = StatusCode.PERMISSION_DENIED


class Malformed(Refused, UsageError):
    """The request makes no sense."""

    code = StatusCode.INVALID_ARGUMENT


class UnknownRun(Refused, UsageError):
    """The coordinator has no such run."""

    code = StatusCode.NOT_FOUND


_REFUSALS = {refusal.code: refusal for refusal in Refused.__subclasses__()} | {Refused.code: Refused}


def error_of(code: StatusCode, details: str | None, address: str) -> GuardError:
    """Return the error that a caller raises for a call that has ended with this status."""
    refusal = _REFUSALS.get(code)
    if refusal:
        return refusal(details)
    return CoordinatorUnavailable(f"no answer from the coordinator at {address}: {details}")
