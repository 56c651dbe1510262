"""Vector environments of tensors, and stand-ins that follow Isaac Lab's and ManiSkill's source."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Clocks(VectorEnv):
    """Episodes follow a script, whatever the actions. Nothing waits, unless resets are disabled.

    Copy i's episodes last 3 + i steps. Its odd ones terminate and its even ones are truncated. Step
    t of an episode pays t, and the first choice that it allows is t mod 3.
    """

    def __init__(self, num_envs=3, device="cpu", mode="SAME_STEP", actions="mixed", finals=True):
        self.num_envs, self.device, self.finals = num_envs, torch.device(device), finals
        self.metadata = {"autoreset_mode": AutoresetMode[mode]}
        self.single_observation_space = spaces.Dict(
            time=spaces.Box(0, np.inf, (2,)),
            phase=spaces.Discrete(3, start=5),
            lamps=spaces.MultiBinary(2),
            screen=spaces.Box(0, 255, (8, 8), np.uint8),
        )
        choice, control = spaces.Discrete(3, start=1), spaces.Box(2, 4, (2,))
        mixed = spaces.Dict(choice=choice, control=control)
        self.single_action_space = {"mixed": mixed, "choice": choice, "control": control}[actions]
        self.copies = torch.arange(num_envs, device=device)
        self.age, self.episode, self.misdeeds = torch.zeros(3, num_envs, device=device).long()
        self.was_done = torch.zeros(num_envs, dtype=torch.bool, device=device)

    def observe(self):
        age, choices = self.age, torch.arange(3, device=self.device)
        observations = {
            "time": torch.stack([age, self.episode], 1).float(),
            "phase": 5 + (age + self.copies) % 3,
            "lamps": torch.stack([age % 2, self.episode % 2], 1).to(torch.int8),
            "screen": (10 * age + self.copies).to(torch.uint8)[:, None, None].repeat(1, 8, 8),
        }
        info = {"age": age.clone(), "nested": {"odd": age * 2.0, "_odd": age % 2 == 1}}
        if not isinstance(self.single_action_space, spaces.Box):
            info["action_mask"] = choices >= (age % 3)[:, None]
        return observations, info

    def begin(self, rows):
        self.age *= ~rows
        self.episode += rows

    def reset(self, *, seed=None, options=None):
        if options:
            self.begin(options["reset_mask"])
        else:
            for state in self.age, self.episode, self.was_done:
                state.zero_()
        return self.observe()

    def step(self, actions):
        for action in actions.values() if isinstance(actions, dict) else [actions]:
            assert action.device == self.age.device
            if action.is_floating_point():
                assert action.shape == (self.num_envs, 2) and action.dtype == torch.float32
                self.misdeeds += ~((action >= 2) & (action <= 4)).all(1)
            else:
                self.misdeeds += ((action <= self.age % 3) | (action > 3)) & ~self.was_done
            action.zero_()  # which must not reach the rollout
        self.age += 1
        self.begin(self.was_done)
        done = self.age >= 3 + self.copies
        rewards, terminated = self.age.float(), done & (self.episode % 2 == 1)
        (observations, info), mode = self.observe(), self.metadata["autoreset_mode"]
        if mode is AutoresetMode.NEXT_STEP:
            self.was_done.copy_(done)
        elif mode is AutoresetMode.SAME_STEP:
            finals = {"final_obs": observations, "_final_obs": done, "final_info": info}
            self.begin(done)
            observations, info = self.observe()
            info |= finals if self.finals else {}
        return observations, rewards, terminated, done & ~terminated, info


class Cue(VectorEnv):
    """The first of three steps shows a cue, and the last pays 1 for the choice that matches it."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Box(-1, 2, (2,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs=32, device="cpu", always_shown=False):
        self.num_envs, self.always_shown = num_envs, always_shown
        self.generator = torch.Generator(device)
        self.age, self.cue = torch.zeros(2, num_envs, device=device)

    def observe(self):
        shown = (self.age == 0) | self.always_shown
        return torch.stack([self.age, (2 * self.cue - 1) * shown], 1)

    def draw(self):
        return torch.empty_like(self.cue).bernoulli_(0.5, generator=self.generator)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.age.zero_()
        self.cue.copy_(self.draw())
        return self.observe(), {}

    def step(self, actions):
        done = self.age == 2
        rewards = (done & (actions == self.cue)).float()
        self.age.add_(1).mul_(~done)
        self.cue.copy_(torch.where(done, self.draw(), self.cue))
        return self.observe(), rewards, done, torch.zeros_like(done), {}


class Reach(gym.Env):
    """A point on a line, paid for nearing 0, for five steps. A single environment by its class."""

    def __init__(self, num_envs=8, device="cpu"):
        self.num_envs, self.device = num_envs, torch.device(device)
        self.single_action_space = spaces.Box(-1, 1, (1,))
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.position = torch.zeros(num_envs, 1, device=device)
        self.clock = torch.zeros(num_envs, dtype=torch.int32, device=device)
        self.generator = torch.Generator(device)

    def place(self, rows):
        fresh = torch.rand(len(rows), 1, generator=self.generator, device=self.device)
        self.position[rows], self.clock[rows] = 4 * fresh - 2, 0

    def move(self, action):
        self.position += action.clamp(-1, 1)
        self.clock += 1
        return -self.position[:, 0].abs()


class IsaacLike(Reach):
    """As `ManagerBasedRLEnv`: groups, time-outs, one `extras` for good, no final observation."""

    is_vector_env = True
    metadata = {"render_modes": [None]}
    single_observation_space = spaces.Dict(
        policy=spaces.Box(-np.inf, np.inf, (1,)), critic=spaces.Box(-np.inf, np.inf, (2,))
    )

    def __init__(self, num_envs=8, device="cpu", is_finite_horizon=False, compute_final_obs=False):
        super().__init__(num_envs, device)
        self.cfg = SimpleNamespace(is_finite_horizon=is_finite_horizon, final=compute_final_obs)
        self.extras = {}

    def observe(self):
        critic = torch.cat([self.position, self.clock[:, None]], 1)
        return {"policy": self.position, "critic": critic}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.place(torch.arange(self.num_envs, device=self.device))
        return self.observe(), self.extras

    def step(self, action):
        rewards, time_outs = self.move(action), self.clock >= 5
        if len(rows := time_outs.nonzero()[:, 0]):
            if self.cfg.final:
                self.extras["final_obs"] = {k: each.clone() for k, each in self.observe().items()}
            log = {"Episode/clock": self.clock[rows].float().mean(), "Episode/resets": len(rows)}
            self.extras["log"] = log
            self.place(rows)
        return self.observe(), rewards, torch.zeros_like(time_outs), time_outs, self.extras


class ManiSkillLike(Reach):
    """As `BaseEnv` under its time limit: it resets nothing by itself."""

    metadata = {"render_modes": []}
    single_observation_space = spaces.Box(-np.inf, np.inf, (1,))

    @property
    def elapsed_steps(self):
        return self.clock

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.place((options or {}).get("env_idx", torch.arange(self.num_envs, device=self.device)))
        return self.position, {"elapsed_steps": self.clock}

    def step(self, action):
        rewards, truncated = self.move(action), self.clock >= 5
        info = {"elapsed_steps": self.clock, "is_near": rewards > -0.5}
        return self.position, rewards, torch.zeros_like(truncated), truncated, info


class ManiSkillVectorLike(VectorEnv):
    """As `ManiSkillVectorEnv`: the older names, and only in steps that end an episode."""

    def __init__(self, num_envs=8, device="cpu"):
        self.env, self.num_envs, self.auto_reset = ManiSkillLike(num_envs, device), num_envs, True
        self.single_observation_space = self.env.single_observation_space
        self.single_action_space = self.env.single_action_space

    @property
    def unwrapped(self):
        return self.env

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options=options)

    def step(self, actions):
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        if (done := terminated | truncated).any():
            final, final_info = observations.clone(), {k: each.clone() for k, each in info.items()}
            observations, info = self.reset(options={"env_idx": done.nonzero()[:, 0]})
            info |= {"final_observation": final, "_final_observation": done}
            info |= {"final_info": final_info, "_final_info": done, "_elapsed_steps": done}
        return observations, rewards, terminated, truncated, info
