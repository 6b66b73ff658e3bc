"""The `mode` and `options` of `torch.compile`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch._inductor import list_mode_options

from snell._core import Error

#: Seconds of search for each graph. The other modes have none.
MODES = {
    "max-autotune": 10,
    "max-autotune-no-cudagraphs": 10,
}


@dataclass(frozen=True)
class Options:
    search_seconds: float = 0
    fallback: bool = True
    libraries: bool = True
    check: bool = False
    #: For tests: run graphs in the reference interpreter, which builds no kernel.
    interpret: bool = False


def parse_options(mode: str | None, options: Mapping[str, object] | None) -> Options:
    if mode is not None and mode not in (known := list_mode_options()):
        raise Error(f"there is no mode {mode!r}; the modes are {', '.join(known)}")
    given = dict(options or {})
    seconds = given.pop("search_seconds", MODES.get(mode or "default", 0))
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise Error(f"the option search_seconds must be a number from 0 up, not {seconds!r}")

    def switch(name: str, default: bool = True) -> bool:
        value = given.pop(name, default)
        if not isinstance(value, int):
            raise Error(f"the option {name} must be True or False, not {value!r}")
        return bool(value)

    parsed = Options(seconds, switch("fallback"), switch("libraries"), switch("check", False))
    if given:
        raise Error(
            f"Snell has no option {next(iter(given))!r}; "
            "its options are search_seconds, fallback, libraries and check"
        )
    return parsed
