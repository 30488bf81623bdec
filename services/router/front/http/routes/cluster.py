"""An operator's routes for the cluster's workers."""

import grpc
from starlette.responses import Response

from baton.common.errors import RequestError
from baton.router.front.http.observing import describe_cluster, scrape_targets, workers_of
from baton.router.front.http.routes.call import RouteCall, json_response
from baton.router.front.transfer_check import try_transfers
from baton.v1.worker_pb2 import DrainRequest


async def show(call: RouteCall) -> Response:
    return json_response(describe_cluster(call.router))


async def list_scrape_targets(call: RouteCall) -> Response:
    return json_response(scrape_targets(call.router))


async def drain_worker(call: RouteCall) -> Response:
    workers = {worker.id: worker for _, worker in workers_of(call.router)}
    if not (worker := workers.get(call.id)):
        raise RequestError(404, f"no worker has this id; there are: {', '.join(sorted(workers))}")
    try:
        await worker.control.Drain(DrainRequest(), timeout=5, metadata=worker.metadata)
    except grpc.aio.AioRpcError as error:
        raise RequestError(503, f"worker {worker.id} does not answer: {error.code().name}") from None
    return json_response({"id": worker.id, "state": "draining"}, 202)


async def check_transfers(call: RouteCall) -> Response:
    return json_response({"transfers": await try_transfers(call.router)})
