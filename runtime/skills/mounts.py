"""The read-only mounts and the environment variables that a skill adds to its sandbox."""

import os
from collections.abc import Mapping

from fumehood.sandbox import HOME, Mount
from fumehood.sandbox.view.toolchain import base_python

from .skill import PLUGIN, Skill

FOLDER_VARIABLES = ("SKILL_DIR", "CLAUDE_SKILL_DIR", "HERMES_SKILL_DIR")


def plugin_variables(skill: Skill) -> dict[str, str]:
    if not (plugin := skill.plugin or skill).name.startswith(PLUGIN):
        return {}
    places = {"PLUGIN_ROOT": str(plugin.folder), "PLUGIN_DATA": HOME}
    return places | {f"CLAUDE_{name}": place for name, place in places.items()}


def mounts_and_env(
    skill: Skill, path: str, user_home: str
) -> tuple[list[Mount], Mapping[str, str]]:
    """`path` is the PATH that the sandbox would have without the skill."""
    folder, whole = str(skill.folder), str((skill.plugin or skill).folder)
    mounts = [Mount(whole, whole, toolchain=True)]
    variables = dict.fromkeys((*FOLDER_VARIABLES, "PYTHONPATH"), folder) | plugin_variables(skill)
    for other in skill.requires:  # Mounted as a sibling, as in a collection: `$SKILL_DIR/../NAME`.
        beside = str(skill.folder.with_name(other.name))
        mounts.append(Mount(str(other.folder), beside, toolchain=True))
    if skill.environment:
        modules, venv = (f"{skill.environment}/{part}" for part in ("node_modules", "python"))
        if os.path.isdir(modules):
            # An ES module ignores NODE_PATH, but its search for packages ends at the root.
            mounts.append(Mount(modules, "/node_modules", toolchain=True))
            path = f"{modules}/.bin:{path}"
        if os.path.isdir(venv):
            mounts += [Mount(venv, venv, toolchain=True), *base_python(venv, user_home)]
            path, variables["VIRTUAL_ENV"] = f"{venv}/bin:{path}", venv
        variables["PATH"] = path
    plugins = (one.plugin or one for one in (skill, *skill.bundled_with))
    programs = dict.fromkeys(f"{p.folder}/bin" for p in plugins if p.name.startswith(PLUGIN))
    if found := list(filter(os.path.isdir, programs)):  # Last, so that they replace no program.
        variables["PATH"] = ":".join([path, *found])
    for other in skill.bundled_with:  # A sandbox has one Python, so their packages are appended.
        theirs = [m for m in mounts_and_env(other, path, user_home)[0] if m.name != "/node_modules"]
        mounts += [mount for mount in theirs if mount not in mounts]
        libraries = {"PYTHONPATH": [other.folder], "NODE_PATH": []}
        if other.environment:
            libraries["PYTHONPATH"] += other.environment.glob("python/lib/*/site-packages")
            libraries["NODE_PATH"] += other.environment.glob("node_modules")
            mounts += [Mount(str(m), str(m), toolchain=True) for m in libraries["NODE_PATH"]]
        for name, folders in libraries.items():
            if folders:
                earlier = [variables[name]] if variables.get(name) else []
                variables[name] = ":".join([*earlier, *map(str, folders)])
    return mounts, variables
