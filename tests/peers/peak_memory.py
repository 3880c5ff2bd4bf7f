"""Runs the command in its arguments, then prints one JSON line with that command's peak resident memory."""

import json
import resource
import subprocess
import sys

subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps({"peak_bytes": peak if sys.platform == "darwin" else peak * 1024}))
