"""A scripted worker with a long window, and with steps that grow with their batch as a fast GPU's do."""

import sys

from baton.cli.flags import read_settings, start_logging
from baton.cli.main import parse
from baton.cli.worker import run_worker
from baton.common.settings import WorkerSettings
from benchmarks.bystanders.cases import WINDOW
from harness.scripted import Script, ScriptedEngine

if __name__ == "__main__":
    args, script = parse(sys.argv[2:]), Script(float(sys.argv[1]), stream_seconds=0.0002, max_streams=256)
    script.fingerprint.max_model_len = WINDOW
    start_logging(args.id, args)
    sys.exit(run_worker(args.command, read_settings(WorkerSettings, args), lambda: ScriptedEngine(script)))
