"""Real speech, from Debian's pocketsphinx-testdata."""

import os

import pytest
from detect_speech import DEBIAN_RECORDINGS


def need_recordings():
    """Skips a test without them, or in CI fails it."""
    if not DEBIAN_RECORDINGS.exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"needs real speech from Debian's pocketsphinx-testdata: {DEBIAN_RECORDINGS} is missing")
