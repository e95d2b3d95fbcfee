"""Skills to install."""

import json

from fumehood import Registry


def manifest(name, body="Do it.", description="For a test.", **metadata):
    head = f"name: {name}\ndescription: {description}\n"
    if metadata:
        head += f"metadata: {json.dumps({k.replace('_', '-'): v for k, v in metadata.items()})}\n"
    return f"---\n{head}---\n{body}\n"


def install(source, *, build=True, add=None, **options):
    """The names of the skills."""
    with Registry() as registry:
        plan = registry.plan_install(source, **options)
        assert registry.apply(plan, build=build, add=add) == {}
    return [step.name for step in plan.steps]


def update(name, **options):
    with Registry() as registry:
        plan = registry.plan_update(name, **options)
        registry.apply(plan)
    return [step.action for step in plan.steps]
