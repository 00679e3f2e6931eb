"""Argument validation. Each error names the argument, the expectation and the received value."""

import functools
import math
import numbers
import os
import sys
from collections.abc import Collection
from pathlib import Path

_FALLBACK_MEMORY_BYTES = 2**40  # large enough that memory limits reject no realistic request


def check_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Return the argument `name` as an `int` in [minimum, maximum], or raise `ValueError`.

    `maximum` is reported to the user as a memory limit.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}."
        )
    if maximum is not None and int(value) > maximum:
        raise ValueError(
            f"`{name}` is limited to {maximum:,} so that the result fits in memory. "
            f"Received: {name}={value:,}. Reduce `{name}`."
        )
    return int(value)


def check_number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, exclude_low: bool = False
) -> float:
    """Return the argument `name` as a finite `float` in [low, high], or raise `ValueError`.

    With `exclude_low=True`, the interval excludes `low`.
    """
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    satisfies_low = number > low if exclude_low else number >= low
    if not (math.isfinite(number) and satisfies_low and number <= high):
        left_bracket = "(" if exclude_low else "["
        right_bracket = "]" if high < math.inf else ")"
        raise ValueError(
            f"`{name}` must be a number in {left_bracket}{low:g}, {high:g}{right_bracket}. "
            f"Received: {name}={value!r}."
        )
    return number


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return the argument `name` if it is one of `choices`, or raise `ValueError`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"`{name}` must be one of {', '.join(map(repr, choices))}. Received: {name}={value!r}."
        )
    return value


def get_memory_bytes() -> int:
    """Return the smallest of the physical memory and the limits of the process and its container.

    Windows, which reports none of them to the standard library, gets 1 TiB.
    """
    if sys.platform == "win32":
        return _FALLBACK_MEMORY_BYTES
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_read_cgroup_limits()]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)  # "Unlimited" is -1 or a huge number.


@functools.cache  # An eager training step checks the limit for every batch.
def _read_cgroup_limits(root: Path = Path("/")) -> tuple[int, ...]:
    """Return the memory limits of the process's control group and its ancestors, in bytes."""
    limits = []
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 2 lists no controllers, and version 1 has a directory for each.
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group_path = Path(group.lstrip("/"))
        for directory in (group_path, *group_path.parents):
            text = _read_text(root / "sys/fs/cgroup" / controllers / directory / file_name).strip()
            if text.isdigit():
                limits.append(int(text))
    return tuple(limits)


def _read_text(path: Path) -> str:
    """Return the contents of `path`, or `""` if it cannot be read."""
    try:
        return path.read_text()
    except OSError:
        return ""
