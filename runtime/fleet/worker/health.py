"""Whether this machine can run jobs. One that cannot would take each job, only to fail it."""

import shutil
from contextlib import closing
from pathlib import Path

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.confining.backends import BackendChoice
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import State

from ..job_state import open_job_state

MIN_FREE_BYTES = 64 << 20


class Health:
    """Checks the sandbox once, and the policy and the disk each time that it is asked."""

    def __init__(self, worker: State, folder: Path) -> None:
        """Raises if the policy is broken, or there is no sandbox."""
        self._folder, root = folder, str(folder)
        self._policies = Policies(root, worker.user_policy, {}, worker.folder)
        with (
            closing(open_job_state(worker, folder, root)) as state,
            Gate.open(state, root, self._policies, BackendChoice.of(None, None)),
        ):
            pass

    def fault(self) -> str:
        """Empty if there is none."""
        try:
            with explained():
                self._policies.current()
                if shutil.disk_usage(self._folder).free < MIN_FREE_BYTES:
                    return f"{self._folder.parent} has less than {MIN_FREE_BYTES >> 20} MiB free"
        except FumehoodError as error:
            return str(error)
        return ""
