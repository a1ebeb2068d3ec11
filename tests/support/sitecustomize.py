"""Python runs this first in the processes that tests start, so that they start and end sooner."""

import atexit
import gc
import sys

gc.set_threshold(100_000)  # importing torch makes many objects and little garbage
atexit.register(gc.freeze)
sys.dont_write_bytecode = False
