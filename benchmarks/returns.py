"""Returns after training, against their targets.

    python benchmarks/returns.py [TASK ...] [--seeds 0 1 2] [--device D] [--set NAME=VALUE ...]

Each figure is the final agent, greedy, on 200 episodes (20 in MuJoCo) reset with seeds from 10000.
The median over training seeds is held against the target, and a miss makes the exit status 1. A
seed's figure is followed by what `sd.diagnose` finds in its run, which should be nothing.
"""

import argparse
import math
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from gymnasium.wrappers import TimeLimit

import samedevice as sd
from samedevice.config.files import own_options, read_document
from samedevice.config.plain_yaml import read_value

EXAMPLES = Path(__file__).parent.parent / "examples"


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    target: float
    options: dict = {}
    measured_in: dict = {}
    """Another environment or other arguments, as `sd.evaluate` takes them."""
    info: str | None = None
    """A number in the last info, to measure in place of the return."""
    episodes: int = 200


def example(name):
    return f"{EXAMPLES}/{name}"


def recipe(name):
    return own_options(read_document(EXAMPLES / "recipes" / name)).options


def minatar(game):
    from minatar.gym import BaseEnv

    return TimeLimit(BaseEnv(game, use_minimal_action_set=True), 2500)


def mujoco(name, target, **arguments):
    return Task("CrossQ", f"{name}-v5", 100_000, target, {"env_kwargs": arguments}, episodes=20)


def without(*keys):
    kept = {"direction", "image", "mission"} - {*keys}
    return {"wrappers": [{"FilterObservation": {"filter_keys": sorted(kept)}}]}


BREAKOUT, ASTERIX = partial(minatar, "breakout"), partial(minatar, "asterix")
DOOR_KEY = "minigrid:MiniGrid-DoorKey-5x5-v0"
FETCH, OPEN_DOOR = "minigrid:MiniGrid-Fetch-5x5-N2-v0", "minigrid:BabyAI-OpenDoorDebug-v0"
BITS = example("envs/bit_flipping.py:BitFlippingEnv")
DIALS = example("envs/dials.py:DialsEnv")
RECALL = example("envs/recall.py:RecallEnv")
STREAMING = example("envs/streaming.py:StreamingEnv")
SACRIFICE = example("envs/sacrifice.py:SacrificeEnv")
SWARM = example("envs/swarm.py:SwarmEnv")
DEEP_SEA = example("envs/deep_sea.py:DeepSeaEnv")
CORRIDOR = example("envs/corridor.py:CorridorEnv")
SUSPECTS, CROWD = example("envs/suspects.py:SuspectsEnv"), {"fewest": 20, "most": 20}
SPREAD = "mpe2.simple_spread_v4:parallel_env"
PENDULUM = {"env": "Pendulum-v1", "env_kwargs": {}}
NONE = -math.inf

TASKS = {
    "ppo-cartpole": Task("PPO", "CartPole-v1", 100_000, 475),
    "ppo-packing": Task("PPO", example("envs/packing.py:PackingEnv"), 50_000, 75),
    "ppo-dials": Task("PPO", DIALS, 50_000, 19),
    "ppo-pendulum": Task("PPO", "Pendulum-v1", 200_000, -250),
    "ppo-recall": Task("PPO", RECALL, 50_000, 1.45, {"memory": "lstm"}),
    "ppo-blind-cartpole": Task(
        "PPO",
        example("envs/blind_cartpole.py:make"),
        100_000,
        475,
        recipe("ppo-blind-cartpole.yaml"),
    ),
    "ppo-lunarlander": Task(
        "PPO", "LunarLander-v3", 1_000_000, 200, recipe("ppo-lunarlander.yaml")
    ),
    "ppo-lunarlander-defaults": Task("PPO", "LunarLander-v3", 1_000_000, 200),
    "ppo-frozenlake": Task("PPO", "FrozenLake-v1", 200_000, 0.7),
    "ppo-hopper": Task("PPO", "Hopper-v5", 1_000_000, 2000, recipe("ppo-mujoco.yaml")),
    "ppo-swarm": Task("PPO", SWARM, 2_000_000, -200, {"env_kwargs": {"num_envs": 256}}, PENDULUM),
    "dqn-streaming": Task("DQN", STREAMING, 30_000, 84),
    "dqn-streaming-encoder": Task(
        "DQN", STREAMING, 30_000, 84, {"encoder": example("streaming_encoder.py:StreamingEncoder")}
    ),
    "dqn-dials": Task("DQN", DIALS, 50_000, 17),
    "dqn-recall": Task("DQN", RECALL, 100_000, 1.3, {"memory": "lstm"}),
    "dqn-cartpole": Task("DQN", "CartPole-v1", 50_000, 475, recipe("dqn-cartpole.yaml")),
    "dqn-acrobot": Task("DQN", "Acrobot-v1", 100_000, -90, recipe("dqn-acrobot.yaml")),
    "dqn-cartpole-defaults": Task("DQN", "CartPole-v1", 100_000, 475),
    "dqn-acrobot-defaults": Task("DQN", "Acrobot-v1", 100_000, -100),
    "dqn-mountaincar": Task("DQN", "MountainCar-v0", 200_000, -130),
    "dqn-bits-her": Task("DQN", BITS, 40_000, 0.95, {"her": True}, info="is_success"),
    "dqn-bits": Task("DQN", BITS, 40_000, NONE, info="is_success"),
    "td3-pendulum": Task("TD3", "Pendulum-v1", 20_000, -180),
    "tqc-pendulum": Task("TQC", "Pendulum-v1", 20_000, -180),
    "sac-pendulum": Task("SAC", "Pendulum-v1", 20_000, -180),
    "sac-halfcheetah": Task("SAC", "HalfCheetah-v5", 100_000, NONE, recipe("sac-mujoco.yaml")),
    "crossq-halfcheetah": mujoco("HalfCheetah", 7000),
    "crossq-hopper": mujoco("Hopper", 2700),
    "crossq-walker2d": mujoco("Walker2d", 3900),
    "crossq-ant": mujoco("Ant", 2300, include_cfrc_ext_in_observation=False),
    "crossq-humanoid": mujoco("Humanoid", 2000),
    "crossq-mountaincar": Task("CrossQ", "MountainCarContinuous-v0", 20_000, 85),
    "sac-mountaincar": Task("SAC", "MountainCarContinuous-v0", 20_000, 85),
    "pqn-breakout": Task("PQN", BREAKOUT, 2_000_000, 25),
    "pqn-asterix": Task("PQN", ASTERIX, 2_000_000, 40),
    "ppo-breakout": Task("PPO", BREAKOUT, 500_000, 15),
    "ppo-doorkey": Task("PPO", DOOR_KEY, 100_000, 0.9, without("direction", "mission")),
    "dqn-highway": Task("DQN", "highway_env:highway-fast-v0", 5000, 20, episodes=20),
    "ppo-suspects": Task("PPO", SUSPECTS, 30_000, 0.9),
    "ppo-suspects-20": Task("PPO", SUSPECTS, 30_000, 0.9, {}, {"env_kwargs": CROWD}),
    "ppo-fetch": Task("PPO", FETCH, 200_000, 0.7),
    "ppo-fetch-no-mission": Task("PPO", FETCH, 200_000, NONE, without("mission")),
    "ppo-opendoor": Task("PPO", OPEN_DOOR, 300_000, NONE),
    "ppo-opendoor-no-mission": Task("PPO", OPEN_DOOR, 300_000, NONE, without("mission")),
    "ppo-recall-threaded": Task("PPO", RECALL, 50_000, 1.4, {"memory": "lstm", "threaded": True}),
    "rnd-deep-sea": Task("PPO", DEEP_SEA, 40_000, 0.9, {"curiosity": "rnd"}),
    "icm-deep-sea": Task("PPO", DEEP_SEA, 40_000, NONE, {"curiosity": "icm"}),
    "ppo-deep-sea": Task("PPO", DEEP_SEA, 40_000, NONE),
    "rnd-corridor": Task("PPO", CORRIDOR, 100_000, NONE, {"curiosity": "rnd"}),
    "icm-corridor": Task("PPO", CORRIDOR, 100_000, 0.9, {"curiosity": "icm"}),
    "ppo-corridor": Task("PPO", CORRIDOR, 100_000, NONE),
    "poca-sacrifice": Task("POCA", SACRIFICE, 200_000, 0.8),
    "ppo-sacrifice": Task("PPO", SACRIFICE, 200_000, NONE),
    "poca-spread": Task("POCA", SPREAD, 100_000, NONE),
    "ppo-spread": Task("PPO", SPREAD, 100_000, NONE),
}


def measure(task, seed, options):
    options = {"progress": False, **task.options, **options, "steps": task.steps, "seed": seed}
    with getattr(sd, task.algorithm)(task.env, **options) as trainer:
        agent = trainer.learn().agent
        result = sd.evaluate(agent, episodes=task.episodes, seed=10_000, **task.measured_in)
        value = result.info[task.info] if task.info else result.mean_return
        return value, " ".join([f"{value:.4g}", *(each.kind for each in sd.diagnose(trainer))])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    parser.add_argument("--out", help="a folder in which to keep the runs")
    args = parser.parse_args()
    options = {name: read_value(text) for name, text in (s.split("=", 1) for s in args.set)}

    missed = False
    for name in args.tasks or TASKS:
        task, began = TASKS[name], time.process_time()
        outs = {seed: args.out and f"{args.out}/{name}/seed-{seed}" for seed in args.seeds}
        own = options | {"device": args.device}
        returns, shown = zip(*(measure(task, s, own | {"out": outs[s]}) for s in outs), strict=True)
        seconds = (time.process_time() - began) / len(returns)
        missed |= median(returns) < task.target
        print(
            f"{name:25} {task.steps:>9,} steps  median {median(returns):8.4g}  "
            f"target {task.target:<5g} {'met   ' if median(returns) >= task.target else 'MISSED'} "
            f"({', '.join(shown)})  {seconds:.0f} CPU s a seed",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
