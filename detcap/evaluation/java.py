"""How the metrics run Java: in one locale, and never for ever."""

import subprocess
from collections.abc import Sequence

# METEOR cannot read back the decimal commas that it writes in other locales.
OPTIONS = (
    "-Dfile.encoding=UTF-8",
    "-Duser.language=en",
    "-Duser.country=US",
    "-Duser.language.format=en",
    "-Duser.country.format=US",
)
START_SECONDS = 300.0
"""A process may take this long, and a further time for each caption."""


def run_java(
    command: Sequence[str], text: str = "", seconds: float = 0
) -> subprocess.CompletedProcess[bytes]:
    """Run a Java program on `text`. Raises SubprocessError if it fails or outlasts its limit."""
    limit = START_SECONDS + seconds
    try:
        done = subprocess.run(
            [command[0], *OPTIONS, *command[1:]],
            input=text.encode(errors="replace"),
            capture_output=True,
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        raise too_slow(limit) from None
    if done.returncode:
        raise failed(done.stderr)
    return done


def too_slow(limit: float) -> subprocess.SubprocessError:
    """The error for a process that was stopped."""
    return subprocess.SubprocessError(f"Java gave no answer in {limit:.0f} s, and was stopped")


def failed(stderr: bytes) -> subprocess.SubprocessError:
    """The error for a process that ended badly."""
    said = stderr.decode(errors="replace").strip()[-1000:]
    return subprocess.SubprocessError(f"Java failed: {said or 'it gave no reason'}")
