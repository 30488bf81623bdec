"""`python -m benchmarks.scripted.worker STEP_SECONDS ROLE [flags]`: a worker with a scripted engine.

With `--kv-ram` it has a tier, and claims a prefill that is slow enough for fetches to pay.
"""

import sys

from baton.cli.flags import read_settings, start_logging
from baton.cli.main import parse
from baton.cli.worker import run_worker
from baton.common.settings import WorkerSettings
from harness.scripted import Script, ScriptedEngine

if __name__ == "__main__":
    args, script = parse(sys.argv[2:]), Script(step_seconds=float(sys.argv[1]))
    if args.kv_ram:
        script.has_disk, script.prefill_token = set(), 0.01
    start_logging(args.id, args)
    sys.exit(run_worker(args.command, read_settings(WorkerSettings, args), lambda: ScriptedEngine(script)))
