"""Giving a call the default limits of the machine that runs it."""

from dataclasses import replace

from fumehood.policy import Chain, Limits, Policy
from fumehood.sandbox import Spec, Stop
from fumehood.sandbox.process.capacity import Capacity


def with_default_limits(spec: Spec, policy: Policy, chain: Chain, capacity: Capacity) -> Spec:
    defaults = Limits(memory=capacity.default_memory, processes=capacity.default_processes)
    stated = policy.limits(chain, defaults)
    memory, processes = stated.memory or defaults.memory, stated.processes or defaults.processes
    is_default = {
        Stop.MEMORY: memory == defaults.memory,
        Stop.PROCESSES: processes == defaults.processes,
    }
    by_default = frozenset(limit for limit in is_default if is_default[limit])
    limits = replace(spec.limits, memory=memory, processes=processes, by_default=by_default)
    return replace(spec, limits=limits)
