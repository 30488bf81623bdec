"""Real workers, called as a faulty router would call them, never decode from a bad handle."""

import secrets

import grpc
import psutil
import pytest

from baton.common.rpc import worker_metadata
from baton.v1 import types_pb2 as pb
from baton.v1.context_pb2 import PrefillRequest
from baton.v1.context_pb2_grpc import ContextServiceStub
from baton.v1.generation_pb2 import GenerateRequest, Start
from baton.v1.generation_pb2_grpc import GenerationServiceStub
from tests.support.stack import api_layer


class HandOff:
    def __init__(self, cluster):
        self._workers = cluster.workers()
        context = self._workers["context-0"]
        self._metadata = worker_metadata(psutil.Process(context["pid"]).environ()["BATON_WORKER_TOKEN"])
        self.log = api_layer().probe_log(16)
        with grpc.insecure_channel(context["address"]) as channel:
            reply = ContextServiceStub(channel).Prefill(PrefillRequest(job=self._job()), 60, self._metadata)
        self.log.choices[0].output_token_ids.extend(reply.results[0].token_ids)
        self.params = reply.disaggregated_params
        self.params.request_type, self.params.worker_address = pb.REQUEST_TYPE_GENERATION_ONLY, context["address"]

    def generate(self, worker="generation-0"):
        """The first output."""
        request = GenerateRequest(starts=[Start(job=self._job(), disaggregated_params=self.params)])
        with grpc.insecure_channel(self._workers[worker]["address"]) as channel:
            return next(GenerationServiceStub(channel).Generate(iter([request]), 60, self._metadata)).outputs[0]

    def _job(self):
        return pb.Job(job_id=secrets.token_hex(8), router_id="test", log=self.log)


def assert_refused(output, cause):
    assert (output.failure.code, list(output.token_ids)) == (pb.FAILURE_CODE_BAD_HANDLE, [])
    assert cause in output.failure.message


def test_a_handle_is_read_once(cluster):
    hand_off = HandOff(cluster)
    assert hand_off.generate().usage.transferred_tokens == len(hand_off.log.prompt_token_ids)
    assert_refused(hand_off.generate("generation-1"), "the handle has")


def test_an_idle_worker_frees_an_unread_handle_and_then_refuses_it(cluster):
    expired, hand_off = cluster.metrics("context-0")["baton_expired_handles_total"], HandOff(cluster)
    cluster.wait_until(lambda: cluster.workers()["context-0"]["held_handles"] == 1, "the handle is held", 3)
    cluster.wait_until_nothing_is_held(10)
    assert cluster.metrics("context-0")["baton_expired_handles_total"] == expired + 1
    assert_refused(hand_off.generate(), "expired")


@pytest.mark.parametrize("cause", ["another prompt", "earlier incarnation", "dtype"])
def test_a_handle_that_does_not_match_is_refused(cluster, cause):
    hand_off = HandOff(cluster)
    if cause == "another prompt":
        hand_off.log.prompt_token_ids[3] += 1
    elif cause == "dtype":
        hand_off.params.fingerprint.dtype = "bfloat16"
    else:
        hand_off.params.incarnation = "earlier"
    assert_refused(hand_off.generate(), cause)
    cluster.wait_until_nothing_is_held(10)
