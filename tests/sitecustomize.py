"""Python runs this first in the processes that tests start. Collecting garbage less often starts torch far sooner."""

import gc

gc.set_threshold(100_000)
