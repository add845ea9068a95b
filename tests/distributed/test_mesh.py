"""How ranks find a network interface to meet on, and which groups they form, and how they leave."""

import os
import socket
import subprocess
import sys

import pytest
import torch.distributed as dist

import xltrain as xt
from tests.ranks import on_ranks
from xltrain.distributed import network
from xltrain.distributed.mesh import Launch

FIRST, SECOND = "10.0.0.1", "10.0.0.2"


@pytest.fixture
def chosen(monkeypatch):
    """The interface that a rank takes on a made-up host, where the other rank has posted `others_address`."""

    def choose(rank, own_name, routes, others_address, **env):
        monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "first", "LOCAL_WORLD_SIZE": "1", **env})
        monkeypatch.setattr(network, "_hostname_address", lambda: own_name)
        monkeypatch.setattr(network, "_source_address_for", routes.__getitem__)
        interfaces = {"172.17.0.1": "docker0", FIRST: "eth0", SECOND: "eth1"}
        monkeypatch.setattr(network, "_interfaces", lambda: {socket.inet_aton(a): n for a, n in interfaces.items()})
        store = dist.HashStore()
        store.set(f"address/{1 - rank}", others_address)
        network.choose_gloo_interface(store, rank, 2)
        assert store.get(f"address/{rank}").decode() == routes["first"], "the others may be waiting for it"
        return os.environ.get("GLOO_SOCKET_IFNAME")

    return choose


def test_a_host_whose_name_is_loopback_takes_its_way_to_the_first(chosen):
    assert chosen(1, "127.0.1.1", {"first": SECOND}, "127.0.0.1") == "eth1"


def test_the_first_host_takes_its_way_to_another(chosen):
    assert chosen(0, "127.0.1.1", {"first": "127.0.0.1", SECOND: FIRST}, SECOND) == "eth0"


def test_nothing_changes_on_one_host_or_with_a_sound_name_or_the_users_choice(chosen):
    assert chosen(0, "127.0.1.1", {"first": "127.0.0.1"}, "127.0.0.1") is None
    assert chosen(1, SECOND, {"first": SECOND}, FIRST) is None
    assert chosen(1, "127.0.1.1", {"first": SECOND}, FIRST, GLOO_SOCKET_IFNAME="ib0") == "ib0"


def test_an_address_of_no_known_interface_names_the_variable(chosen):
    with pytest.raises(xt.ConfigError, match="Set GLOO_SOCKET_IFNAME"):
        chosen(1, "127.0.1.1", {"first": "10.9.9.9"}, FIRST)


def test_the_real_route_to_loopback_has_the_loopback_interface():
    assert network._interface_with(network._source_address_for("127.0.0.1")) in ("lo", "lo0")


def collectives_in_groups():
    launch = Launch.detect(60)
    launch.join("gloo")
    comm = launch.new_communicator(lambda: "testing", [[0], [1, 2]])
    own, last = launch.rank, comm.world_size - 1
    scattered = comm.scatter(None if comm.rank else [own + 10, own + 20][: comm.world_size])
    found = comm.rank, comm.all_gather(own), comm.all_gather_async([own])(), comm.broadcast(own, last), scattered
    comm.close(abruptly=False)
    return found


def test_a_communicator_over_some_ranks_counts_within_its_group():
    assert on_ranks(3, collectives_in_groups) == [
        (0, [0], [[0]], 0, 10),
        (0, [1, 2], [[1], [2]], 2, 11),
        (1, [1, 2], [[1], [2]], 2, 21),
    ]


LEAVING = """
import atexit, sys
import torch.distributed as dist
atexit.register(lambda: print("alive at exit:", dist.is_initialized()))
import xltrain as xt
xt.Engine(accel="cpu")
print("alive before:", dist.is_initialized())
"""


@pytest.mark.slow
def test_the_process_group_ends_with_the_process():
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "WORLD_SIZE": "2"}
    envs = [os.environ | place | {"RANK": rank, "GLOO_SOCKET_IFNAME": "lo"} for rank in "01"]
    ranks = [subprocess.Popen([sys.executable, "-c", LEAVING], env=env, stdout=subprocess.PIPE) for env in envs]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert outputs == [b"alive before: True\nalive at exit: False\n"] * 2
