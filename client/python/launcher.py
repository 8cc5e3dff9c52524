#!python
"""Becomes the program of the same name in the tensord package, without importing the package."""

import importlib.util
import os
import signal
import sys

package = importlib.util.find_spec("tensord")
if package is None or package.origin is None:
    sys.exit(f"{sys.argv[0]}: {sys.executable} cannot find the package tensord. Install it again.")

# Python ignores these two, and a program would inherit that.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

name = os.path.basename(os.path.realpath(__file__))
program = os.path.join(os.path.dirname(package.origin), name)
os.execv(program, [program, *sys.argv[1:]])
