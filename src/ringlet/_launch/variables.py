"""The environment variables by which each engine finds the other processes."""

import json
from collections.abc import Mapping
from typing import Any

from ringlet._launch import obstacles, takeover
from ringlet._launch.endpoints import LOOPBACK
from ringlet._launch.world import World
from ringlet._membership.view import MAX_MEMBERS
from ringlet._network.addresses import Endpoint
from ringlet._network.profile import NodeProfile
from ringlet._settings import as_variables

Variables = dict[str, str]

# Left over from another launcher, these would send the commands elsewhere.
STALE = (
    "TORCHELASTIC_USE_AGENT_STORE",
    "MLX_RANK",
    "MLX_HOSTFILE",
    takeover.VARIABLE,
    obstacles.NO_STORE,
    obstacles.NO_GLOO,
)


def for_machine(world: World) -> Variables:
    """Defaults for all of this machine's processes. What the user has set is kept."""
    variables = {
        # Without it Gloo uses whatever the host name resolves to, which is often the loopback address.
        "GLOO_SOCKET_IFNAME": world.interface,
        # Without the sign, NCCL takes the name for a prefix.
        "NCCL_SOCKET_IFNAME": f"={world.interface}",
    }
    if not world.own.resources.accelerated:
        # Without it, accelerate and Hugging Face's Trainer train alone on each machine, and report success.
        variables["ACCELERATE_USE_CPU"] = "true"
        if world.world_size > 1:
            # Lightning would pick Apple's GPU, on which it has no strategy for several processes. The
            # first is a default, and the second holds for a script that passes accelerator="auto".
            variables |= {"PL_TRAINER_ACCELERATOR": "cpu", "DISABLE_MPS": "1"}
    return variables


def for_process_count(world: World) -> Variables:
    """More defaults, for a launcher that starts the processes itself."""
    processes = world.own.resources.processes
    # Lightning's Trainer takes these for arguments that the script leaves out.
    variables = {"PL_TRAINER_NUM_NODES": str(len(world.machines)), "PL_TRAINER_DEVICES": str(processes)}
    # And Fabric these.
    variables |= {"LT_NUM_NODES": str(len(world.machines)), "LT_DEVICES": str(processes)}
    if processes > 1:
        variables["OMP_NUM_THREADS"] = str(max(NodeProfile.detect().cores // processes, 1))
    return variables


def for_ringlet(world: World, keywords: Mapping[str, Any], peers: list[str]) -> Variables:
    """Lets a command that calls `ringlet.join` meet all the others, with the options of the launcher."""
    variables = as_variables(keywords)
    if world.world_size <= MAX_MEMBERS:
        variables["RINGLET_SIZE"] = str(world.world_size)
    if peers:
        # A port that the user gave is a launcher's. A bare address stands for all that a command may have.
        variables["RINGLET_PEERS"] = ",".join(
            dict.fromkeys([*peers, *(machine.host for machine in world.machines)])
        )
    return variables


def identity(world: World, local_rank: int, restarts: int, max_restarts: int, hostfile: str) -> Variables:
    """One process's place in the job. These replace what the user has set."""
    rank, nodes = world.first_rank + local_rank, len(world.machines)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": world.own.resources.processes,
        "GROUP_RANK": world.rank,
        "GROUP_WORLD_SIZE": nodes,
        "NODE_RANK": world.rank,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world.world_size,
        "MASTER_ADDR": world.master[0],
        "MASTER_PORT": world.master[1],
        # By this Lightning knows not to start processes of its own.
        "TORCHELASTIC_RUN_ID": world.id,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": max_restarts,
    }
    if local_rank:  # A group takes one primary, so only a machine's first command inherits that claim.
        variables["RINGLET_PRIMARY"] = 0
    if world.world_size > 1:  # A ring of one would wait for itself.
        variables |= {"MLX_RANK": rank, "MLX_HOSTFILE": hostfile}
    return {name: str(value) for name, value in variables.items()}


def for_takeover(world: World, request: takeover.Takeover, false_store: int) -> Variables:
    """These replace what the user has set, so that an engine that is not diverted stays on this machine."""
    return {
        takeover.VARIABLE: request.encoded(),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(false_store),
        # Rank 0 then dials the store too, and does not try to serve it.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": world.interface,
        "NCCL_SOCKET_IFNAME": f"={world.interface}",
        # Without them accelerate refuses a machine with several RTX 4000 cards, though NCCL is not used.
        "NCCL_P2P_DISABLE": "1",
        "NCCL_IB_DISABLE": "1",
    }


def mlx_hostfile(world: World, false_store: int | None = None) -> str:
    """With `false_store`, MLX's ring fails at once. Without a file it would train alone."""
    return json.dumps(
        [
            [str(Endpoint(LOOPBACK, false_store) if false_store else Endpoint(machine.host, port))]
            for machine in world.machines
            for port in machine.resources.ports[1:]
        ]
    )
