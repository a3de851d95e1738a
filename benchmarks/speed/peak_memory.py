"""Run a command, and print the peak memory of its largest process in GB."""

import resource
import subprocess
import sys

exit_code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9)
sys.exit(exit_code)
