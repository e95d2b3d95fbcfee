"""The default limits on memory and processes: a share of what the machine has to give."""

from fumehood.frozen import frozen

_MIB = 1 << 20
_BYTES_PER_TASK = 128 << 10  # The kernel sizes its own `threads-max` like this.


@frozen
class Capacity:
    """What all of a machine's, or a cgroup's, processes can have together."""

    memory: int
    tasks: int = 32768
    """Processes and threads. This many is the kernel's lowest default for `pid_max`."""

    @property
    def default_memory(self) -> int:
        return max(self.memory * 3 // 4 // _MIB, 1) * _MIB

    @property
    def default_processes(self) -> int:
        return max(min(self.tasks, self.memory // _BYTES_PER_TASK, 65536) // 2, 1)
