"""What keeps torch's own networking from joining the machines of a launch.

A launcher cannot tell which engine its command will use, and MLX or `ringlet.join` may do well where Gloo
cannot. So it warns, and sets a variable by which the process raises if it does start Gloo or the store.
"""

import os

from ringlet._launch.world import World
from ringlet._log import log

NO_STORE = "RINGLET_NO_STORE"
NO_GLOO = "RINGLET_NO_GLOO"
REMEDY = "For a torch script, use `ringlet run --backend ringlet` on every machine"


def find(world: World) -> dict[str, str]:
    """The variables to set, each with its reason."""
    found = {}
    macs = [machine.name for machine in world.machines if machine.resources.system == "darwin"]
    # Whoever has built torch with another transport has to choose it by this variable.
    if 0 < len(macs) < len(world.machines) and not os.environ.get("GLOO_DEVICE_TRANSPORT"):
        found[NO_GLOO] = (
            f"Gloo cannot join macOS, on {', '.join(macs)}, with Linux: it has another transport on each"
        )
    elif any("%" in machine.host for machine in world.machines):
        found[NO_GLOO] = "the machines share only link-local IPv6 addresses, which Gloo and MLX cannot use"
    if shut_out := [machine.name for machine in world.machines if not machine.reaches_store]:
        found[NO_STORE] = (
            f"torch's store needs TCP port {world.master[1]} of {world.machines[0].name}, "
            f"whose firewall keeps out {', '.join(shut_out)}"
        )
    return {name: f"{reason}. {REMEDY}" for name, reason in found.items()}


def warn(world: World) -> None:
    for reason in find(world).values():
        log.warning("%s", reason)
    plain = [machine.name for machine in world.machines if not machine.resources.accelerated]
    if 0 < len(plain) < len(world.machines):
        log.warning(
            "there is no accelerator on %s, but there is elsewhere, so accelerate, Trainer and Lightning "
            "would pick different backends. %s, or set ACCELERATE_USE_CPU=true on all",
            ", ".join(plain),
            REMEDY,
        )
