"""The address that a node gives its peers, on made-up hosts."""

import os

import pytest

from zeroimpl.distributed import network

INTERFACES = {"10.0.0.5": "eth0", "10.9.0.5": "ib0", "172.17.0.1": "docker0"}
ROUTES = """Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT
docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0
eth0 00000000 0100000A 0003 0 0 0 00000000 0 0 0
"""
SOURCES = {"10.9.0.1": "10.9.0.5", "10.9.0.5": "10.9.0.5", "worker": "127.0.0.1"}


@pytest.fixture
def names(monkeypatch, tmp_path):
    """The node's own addresses, by name."""
    names = {"worker": ["127.0.1.1"], "10.9.0.5": ["10.9.0.5"], "localhost": ["127.0.0.1"]}
    (tmp_path / "route").write_text(ROUTES)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(network.socket, "gethostname", lambda: "worker")
    monkeypatch.setattr(network, "_ROUTES", tmp_path / "route")
    monkeypatch.setattr(network, "_interfaces", lambda: INTERFACES)
    monkeypatch.setattr(network, "_own_addresses", lambda host: names.get(host, []))
    monkeypatch.setattr(network, "_address_towards", lambda host: SOURCES.get(host, ""))
    return names


@pytest.mark.parametrize(
    ("own", "master", "interface"),
    [
        (["127.0.1.1"], "10.9.0.1", "ib0"),
        ([], "10.9.0.1", "ib0"),
        (["127.0.1.1"], "worker", "eth0"),
        (["127.0.1.1"], "127.0.0.1", None),
        (["127.0.1.1"], "localhost", None),
        (["10.0.0.5"], "10.9.0.1", None),
    ],
)
def test_gloo_gets_an_interface_only_in_place_of_the_loopback(names, own, master, interface):
    names["worker"] = own
    network.choose_interface(master)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface


def test_a_chosen_interface_stays(names):
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    network.choose_interface("10.9.0.1")
    assert os.environ["GLOO_SOCKET_IFNAME"] == "eth0"


def test_a_second_address_is_one_that_torchrun_would_not_know(names):
    hosts = ["10.9.0.5", "10.9.0.1", "localhost", "worker"]
    assert list(filter(network.is_a_second_address, hosts)) == ["10.9.0.5"]
    names["worker"] = ["10.9.0.5"]
    assert list(filter(network.is_a_second_address, hosts)) == []


@pytest.mark.parametrize(
    ("setting", "interface"),
    [
        ("ib", "ib0"),
        ("=ib0,eth1", "ib0"),
        ("^eth,docker", "ib0"),
        ("^=docker0,lo", None),
        ("eth,ib", None),
        ("=ib", None),
        ("lo", None),
    ],
)
def test_nccls_interface_counts_where_gloo_has_none(names, setting, interface):
    names["worker"] = ["10.0.0.5"]
    os.environ["NCCL_SOCKET_IFNAME"] = setting
    assert network.own_address("10.0.0.1") == ("10.9.0.5" if interface else "10.0.0.5")
    network.choose_interface("10.0.0.1")
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface


def test_an_address_is_found_without_a_master_address(names):
    assert network.own_address("") == "10.0.0.5"


def test_gloos_variable_names_the_address_or_is_refused(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,other")
    assert network.own_address("") == "127.0.0.1"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    with pytest.raises(ValueError, match="GLOO_SOCKET_IFNAME is nowhere0"):
        network.own_address("")
