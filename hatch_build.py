"""Compiles the cell for a wheel or an editable install."""

import runpy
import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildCell(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Elsewhere records can be read, and nothing can be run.
        if sys.platform != "linux":
            return
        runpy.run_path(f"{self.root}/sandbox/cell/build.py", run_name="__main__")
        build_data["artifacts"].append("/sandbox/cell/sandbox-cell")
        build_data["pure_python"], build_data["infer_tag"] = False, True
