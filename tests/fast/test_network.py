from baton.common import network
from baton.common.network import free_ports

FIRST_EPHEMERAL_PORT = 32768


def test_free_ports_are_not_those_that_connections_get():
    ports = free_ports(200)
    assert len(set(ports)) == 200
    assert max(ports) < FIRST_EPHEMERAL_PORT


def test_a_port_is_not_given_again_while_its_service_may_be_loading():
    calls = len(network._SPARE_PORTS) // 40  # parallel tests divide the ports among them
    assert len({port for _ in range(calls) for port in free_ports(3)}) == 3 * calls
