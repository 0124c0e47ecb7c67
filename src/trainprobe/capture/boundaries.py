"""Which module to blame for the gradient of a tensor that crosses modules' edges."""

from collections.abc import Sequence

from msgspec import Struct

from trainprobe.capture.recording import Scope
from trainprobe.schema.records import NONE, Call, Phase

_BACKWARD = Phase.BACKWARD  # looking up an enum's member is slow


class Boundary(Struct, eq=False):
    """A tensor at a module's edge, and the module whose backward pass completes its gradient."""

    name: str
    call: int
    blamed: Scope | None
    reader: Scope | None = None
    shared: bool = False

    def passes(self, scope: Scope, entering: bool, around: Sequence[Scope]) -> None:
        """The tensor enters or leaves `scope`, which lies inside the open calls `around`."""
        outer = around[-1] if around else None
        if not entering:
            if self.reader is None:
                self.blamed = outer
        elif self.reader is None or (self.reader is outer and not self.shared):
            self.blamed = self.reader = scope
        elif not any(self.blamed is open_scope for open_scope in around):
            self.blamed, self.shared = outer, True  # several modules add to its gradient

    def gradient_call(self, seen_by: Scope) -> Call:
        blamed = self.blamed
        module, place = (blamed.module, blamed.place) if blamed else (NONE, seen_by.place)
        return Call(NONE, _BACKWARD, module, NONE, place, (), forward=self.call)
