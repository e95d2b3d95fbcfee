"""What a failed run leaves behind: `on_failure: undo`."""

from collections.abc import Iterable
from dataclasses import replace

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.applying.undo import reverse
from fumehood.runtime.result import count

from .course import Course
from .order import Order
from .record import Progress, Record
from .site import Place, Site
from .store import Store, database_explained


def undo(place: Place, course: Course, unfinished: Iterable[Progress]) -> Record:
    """Newest first. After a crash it goes on with those that are not undone yet."""
    state, root = place.state, place.state.workspace
    own = {call for record in course.records.values() for call in record.checkpoints}
    own |= {call for progress in unfinished for call in progress.calls if state.history.has(call)}
    lost = sum(not state.history.has(call) for call in own)
    why = f"{count(len(own) - lost, 'checkpoint')} undone"
    record = Record("done", why + f", and {lost} no longer kept" * bool(lost))
    for checkpoint in state.history.log(root):
        if checkpoint.id in own and not checkpoint.undone:
            place.fence()
            try:
                with explained():
                    reverse(state, root, "undo", checkpoint.id)
            except FumehoodError as error:
                record = Record.failed(f"the undo stopped at {checkpoint.id}: {error}")
                break
    place.settled()
    return replace(record, handed=place.hand_on(()))


def given_up(store: Store, site: Site, order: Order) -> str | None:
    """After a fault on a worker: what there is to add to it, if it fails the run.

    None if the run is only to be stopped, since it has work that would be lost. A fleet's job has
    changed nothing outside its checkout, and nobody can resume it.
    """
    if store.is_shared:
        return ""
    try:
        with database_explained():
            course = Course(order, records := store.records(order.id))
            if not (unfinished := store.progress(course)) and not records:
                return ""
            if not (course.board and "undo" in course.board.workflow.on_failure):
                return None
            with site.enter(order) as place:
                store.close_questions(place.state, order, "the run has failed")
                why = undo(place, course, unfinished).why
                place.state.audit.append("run", run=order.id, state="failed")
                place.finish("failed")
    except FumehoodError:
        return None
    return f"; {why}"
