"""Commands that train ask the desktop not to sleep. The desktop's bus is a stand-in."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems have no session bus")

COMMANDS = {
    "training": ["ringlet", "run", "--size", "1", "--", "sh", "-c", "echo training >&2; exec sleep 60"],
    "Looking for a job": ["ringlet", "finetune", "--join"],
}


@pytest.fixture
def bus(tmp_path_factory):
    with socket.create_server(str(tmp_path_factory.mktemp("d") / "bus"), family=socket.AF_UNIX) as server:
        server.settimeout(30)
        yield server


def environment(bus):
    return {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={bus.getsockname()}", "XDG_SESSION_DESKTOP": "other"}


def be_a_desktop(bus, calls):
    from jeepney import HeaderFields, Parser, new_method_return

    replies = {"Hello": ("s", (":1.1",)), "Inhibit": ("u", (7,))}
    with bus.accept()[0] as client, client.makefile("rb") as stream:
        stream.readline()
        client.sendall(b"OK 0123456789abcdef0123456789abcdef\r\n")
        stream.readline()
        parser = Parser()
        while data := stream.read1():
            for call in parser.feed(data):
                calls[name := call.header.fields[HeaderFields.member]] = call.body
                client.sendall(new_method_return(call, *replies.get(name, ())).serialise(1))


@pytest.mark.parametrize("sign", COMMANDS)
def test_a_machine_stays_awake_until_its_command_ends(local, bus, sign):
    with ThreadPoolExecutor() as pool:
        desktop = pool.submit(be_a_desktop, bus, calls := {})
        process = local.start(COMMANDS[sign], env=environment(bus))
        try:
            wait_until(lambda: "Inhibit" in calls, 30)
            process.expect_output(sign)
            assert "UnInhibit" not in calls
        finally:
            process.interrupt()
            process.wait(30)
        desktop.result()
    assert calls["UnInhibit"] == (7,)


@pytest.mark.parametrize("desktop", ["absent", "silent"])
def test_without_a_desktop_that_answers_a_command_runs_and_says_nothing_of_it(local, bus, desktop):
    env = environment(bus) if desktop == "silent" else {"DBUS_SESSION_BUS_ADDRESS": None}
    process = local.start(["ringlet", "run", "--size", "1", "--", "echo", "trained"], env=env)
    assert process.result(30).strip() == "trained"
    assert "wake" not in process.stderr.lower() and "Traceback" not in process.stderr
