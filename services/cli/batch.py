"""`baton batch`: runs a file of requests through the Files and Batch APIs."""

import argparse
import codecs
import hashlib
import itertools
import json
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from baton.cli.admin import Refused, add_url_argument, call_router, open_router, quoted
from baton.common.errors import StartError
from baton.common.sizes import format_size
from baton.router.batches.input_file import MAX_FILE_BYTES

_ENDED = ("completed", "failed", "expired", "cancelled")
_POLL_SECONDS = 0.5
_OUTAGE_SECONDS = 600  # a batch outlives its routers, so this command waits for one to come back
_TRANSFER_SECONDS = 300
_CHUNK_BYTES = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="requests in OpenAI's batch format, one on each line")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="file for the results, in the order of FILE"
    )
    parser.add_argument("--window", default="24h", help="time after which the batch expires (default: 24h)")
    parser.add_argument(
        "--cancel", action="store_true", help="cancel the batch that runs for OUT, and write what is done"
    )
    add_url_argument(parser)
    parser.add_argument(
        "--api-key",
        default=os.environ.get("BATON_API_KEY", "").partition(",")[0].strip() or None,
        help="your key (default: BATON_API_KEY, or else the admin key that `baton status` would use)",
    )


def run(args: argparse.Namespace) -> int:
    note = Path(f"{args.output}.batch")  # while it exists, the same command picks the batch up
    try:
        if not args.file.is_file():
            raise StartError(f"{args.file} is not a file")
        if args.file.stat().st_size > MAX_FILE_BYTES:
            raise StartError(f"{args.file} is over {format_size(MAX_FILE_BYTES)}, the limit of a batch; split it")
        if args.output.exists() and (not args.output.is_file() or args.output.samefile(args.file)):
            raise StartError("-o must name an ordinary file, and another one than the input")
        batch_id = _batch_for(args, note)
        try:
            batch = _follow(args, batch_id, note)
            if has_results := bool(batch["output_file_id"] or batch["error_file_id"]):
                _write_results(args, batch)
        except KeyboardInterrupt:
            print(f"{batch_id} goes on. Run the same command to pick it up, or add --cancel.", file=sys.stderr)
            raise
        note.unlink()
    except OSError as error:
        raise StartError(f"{error.filename or 'the connection to the router'}: {error.strerror or error}") from None
    counts = batch["request_counts"]
    if has_results:
        lines = f"{counts['completed']:,} succeeded, {counts['failed']:,} failed"
        print(f"Batch {batch['status']}: {lines}. See {args.output}")
    for id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
        call_router(args, f"/v1/files/{id}", "DELETE")
    if batch["errors"]:
        raise StartError(f"{args.file}: {batch['errors']['data'][0]['message']}")
    return int(counts["failed"] > 0)


def _batch_for(args: argparse.Namespace, note: Path) -> str:
    with args.file.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if note.exists():
        batch_id, _, earlier = note.read_text(errors="replace").strip().partition(" ")
        if earlier != digest and not args.cancel:
            raise StartError(
                f"{note} is for a batch of another input. Add --cancel to end that one, or give another -o"
            )
        print(f"Picking up {batch_id}", file=sys.stderr)
        return batch_id
    if args.cancel:
        raise StartError(f"no batch runs for {args.output}: there is no {note}")
    if not os.access(note.parent, os.W_OK):
        raise StartError(f"cannot write in {note.parent}")
    fields = {"endpoint": _endpoint(args.file), "completion_window": args.window, "input_file_id": _upload(args)}
    try:
        body = json.dumps(fields).encode()
        with open_router(
            args, "/v1/batches", "POST", _TRANSFER_SECONDS, body, {"Content-Type": "application/json"}
        ) as reply:
            batch_id = str(json.load(reply)["id"])
        note.write_text(f"{batch_id} {digest}\n")
    finally:
        call_router(args, f"/v1/files/{fields['input_file_id']}", "DELETE")  # the batch has its own copy
    return batch_id


def _fields(line: bytes) -> dict[str, Any]:
    """The router says what is wrong with a line that does not parse."""
    try:
        fields = json.loads(line.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _endpoint(path: Path) -> str:
    """Takes the commonest url, so that a line with another one fails alone."""
    with path.open("rb") as file:
        urls = Counter(str(url) for line in itertools.islice(file, 1000) if (url := _fields(line).get("url")))
    return urls.most_common(1)[0][0] if urls else "/v1/chat/completions"


def _upload(args: argparse.Namespace) -> str:
    boundary = secrets.token_hex(16)
    part = f"--{boundary}\r\nContent-Disposition: form-data; name="
    head = f'{part}"purpose"\r\n\r\nbatch\r\n{part}"file"; filename="{quoted(args.file.name)}"\r\n\r\n'.encode()
    tail = f"\r\n--{boundary}--\r\n".encode()
    size = len(head) + args.file.stat().st_size + len(tail)
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}", "Content-Length": str(size)}
    with args.file.open("rb") as file:
        body = itertools.chain([head], iter(lambda: file.read(_CHUNK_BYTES), b""), [tail])
        with open_router(args, "/v1/files", "POST", _TRANSFER_SECONDS, body, headers) as reply:
            return str(json.load(reply)["id"])


def _follow(args: argparse.Namespace, batch_id: str, note: Path) -> dict[str, Any]:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task, heard, should_cancel = progress.add_task("submitted", total=None), time.monotonic(), args.cancel
        while True:
            try:
                path = f"/v1/batches/{quoted(batch_id)}"
                batch: dict[str, Any] = call_router(args, *((f"{path}/cancel", "POST") if should_cancel else (path,)))
            except StartError as error:
                code = error.status if isinstance(error, Refused) else 503
                if code == 404:
                    raise StartError(f"{error} Check --url and the key, or delete {note} to start again") from None
                if code == 409:  # it has ended before the cancel
                    should_cancel = False
                elif code not in (502, 503, 504) or time.monotonic() - heard > _OUTAGE_SECONDS:
                    raise
                else:
                    progress.update(task, description="waiting for a router")
            else:
                counts, heard, should_cancel = batch["request_counts"], time.monotonic(), False
                status = batch["status"].replace("_", " ") + f", {counts['failed']:,} failed" * bool(counts["failed"])
                answered = counts["completed"] + counts["failed"]
                progress.update(task, description=status, total=counts["total"] or None, completed=answered)
                if batch["status"] in _ENDED:
                    return batch
            time.sleep(_POLL_SECONDS)


def _write_results(args: argparse.Namespace, batch: dict[str, Any]) -> None:
    with tempfile.TemporaryFile(dir=args.output.parent) as results:
        for id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
            with open_router(args, f"/v1/files/{id}/content", seconds=_TRANSFER_SECONDS) as reply:
                shutil.copyfileobj(reply, results)
                if reply.length:
                    raise StartError("the download of the results broke off; run the same command again")
        with args.output.open("wb") as output:
            output.writelines(_in_order(results))
            output.flush()
            os.fsync(output.fileno())  # the router's copy is deleted next


def _in_order(results: IO[bytes]) -> Iterator[bytes]:
    """A result's id ends in the number of its line."""
    results.seek(0)
    offsets, offset = {}, 0
    for line in results:
        offsets[json.loads(line)["id"]] = offset
        offset += len(line)
    for id in sorted(offsets):
        results.seek(offsets[id])
        yield results.readline()
