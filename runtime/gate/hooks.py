"""The one way to observe calls."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import TYPE_CHECKING

from fumehood.rollback import ChangeSet
from fumehood.runtime.result import Result

from .call import Call
from .request import AnyRequest

if TYPE_CHECKING:
    from fumehood.sandbox.spec import RunningServer

    from .confining.egress import EgressAuthorizer


class CallHooks:
    """The events of a call, in order. A subclass overrides those that it needs.

    No hook can allow anything. One that is called before an effect prevents it by raising a
    `FumehoodError`.
    """

    def before_call(self, request: AnyRequest, cleanup: ExitStack) -> AnyRequest | Result:
        """Returns the request to judge, or a result that ends the call. `cleanup` ends with it."""
        return request

    def before_run(self, call: Call, egress: "EgressAuthorizer") -> None:
        """The command is admitted, and its sandbox is about to start."""

    def on_running(self, sandbox: "RunningServer") -> None:
        """A service has started."""

    def before_connect(self, call_id: str, place: str) -> None:
        """The call is about to make its first connection. This runs on the proxy's event loop."""

    def before_apply(self, call_id: str, so_far: Result) -> None:
        """It has ended with this status and output, and its changes are to land or be held."""

    def conflicts(self, request: AnyRequest, changes: ChangeSet) -> Collection[str]:
        """The paths that must be held as conflicts. Nothing else lands meanwhile."""
        return ()

    def after_part(self, request: AnyRequest, result: Result) -> None:
        """Some of a live call's writes have been applied, held or kept, under this result's id."""

    def after_call(self, request: AnyRequest, result: Result) -> None:
        """The outcome has been recorded."""
