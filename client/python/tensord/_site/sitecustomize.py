"""`tensorctl run` puts this folder on Python's path, so that each process starts patched."""

import contextlib
import importlib
import os
import sys


class _Reminder:
    """Says that the package is missing, but only in a process that goes on to use PyTorch."""

    has_spoken = False

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch" and not self.has_spoken:
            self.has_spoken = True
            importlib.import_module("warnings").warn(
                f"tensorctl run: {sys.executable} lacks the package tensord, so this process "
                "shares no weights. Install it there.",
                stacklevel=2,
            )


def _patch() -> None:
    try:
        from tensord import patch
    except ImportError:
        sys.meta_path.insert(0, _Reminder())
    else:
        patch(share_gpu=os.environ.get("TENSORD_SHARE_GPU") == "1")


def _run_the_hidden_one() -> None:
    """Python imports only the first module of this name."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    own = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)


_run_the_hidden_one()
_patch()
