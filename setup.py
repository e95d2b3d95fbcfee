"""Builds four small C programs. None is a Python module.

Without a C compiler the install still succeeds: calls then use the mirror stage, and the Docker
backend says what it lacks.
"""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class Build(build_ext):
    def build_extension(self, extension):
        program = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(program), exist_ok=True)
        options = {"output_dir": self.build_temp, "extra_postargs": extension.extra_compile_args}
        objects = self.compiler.compile(extension.sources, **options)
        self.compiler.link_executable(objects, program, extra_postargs=extension.extra_link_args)


def program(name, sources, compiled, linked):
    options = {"extra_compile_args": compiled, "extra_link_args": linked}
    return Extension(name, sorted(glob(sources)), optional=True, py_limited_api=True, **options)


setup(
    cmdclass={"build_ext": Build},
    ext_modules=[
        # It names no C library, so that it can be preloaded over that of any image.
        program(
            "fumehood.sandbox.stage._rename_shim",
            "sandbox/stage/rename_shim.c",
            ["-U_FORTIFY_SOURCE", "-fno-stack-protector"],
            ["-shared", "-nostdlib", "-Wl,-z,lazy"],
        ),
        program(
            "fumehood.sandbox.bubblewrap._mount_overlay",
            "sandbox/bubblewrap/mount_overlay.c",
            [],
            ["-s"],
        ),
        program(
            "fumehood.sandbox.bubblewrap._supervisor", "sandbox/bubblewrap/supervisor.c", [], ["-s"]
        ),
        program("fumehood.sandbox.docker._init", "sandbox/docker/init/*.c", [], ["-static", "-s"]),
    ],
)
