"""ML-Agents' trainer files, as they are, with their meanings converted to our options."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from samedevice.config.files import Config, Document
from samedevice.config.values import parse_count, parse_number
from samedevice.errors import OptionError, did_you_mean, warn

Keys = tuple[Any, ...]

SECTIONS = ("env_settings", "engine_settings", "checkpoint_settings", "torch_settings")
TOP = ("behaviors", "default_settings", "environment_parameters", *SECTIONS, "debug")
BLOCKS = {"trainer_type", "hyperparameters", "network_settings", "reward_signals", "max_steps"}
TRAINERS = ("ppo", "poca", "sac")
ENGINE = ["width", "height", "quality_level", "time_scale", "no_graphics"]
ENGINE += ["target_frame_rate", "capture_frame_rate"]
# Keys that ML-Agents knows. One that is in a file and is not read has no effect, and is named.
KNOWN = {
    *(*TOP, *BLOCKS, *ENGINE, "no_graphics_monitor", "device", "run_id", "results_dir"),
    *("initialize_from", "load_model", "resume", "force", "train_model", "inference"),
    *("env_path", "env_args", "base_port", "num_envs", "num_areas", "seed", "timeout_wait"),
    *("max_lifetime_restarts", "restarts_rate_limit_n", "restarts_rate_limit_period_s"),
    *("time_horizon", "summary_freq", "checkpoint_interval", "keep_checkpoints", "threaded"),
    *("even_checkpoints", "init_path", "behavioral_cloning", "self_play", "framework"),
    *("batch_size", "buffer_size", "learning_rate", "beta", "epsilon", "lambd", "num_epoch"),
    *("learning_rate_schedule", "beta_schedule", "epsilon_schedule", "shared_critic"),
    *("buffer_init_steps", "tau", "steps_per_update", "init_entcoef", "save_replay_buffer"),
    *("reward_signal_steps_per_update", "normalize", "hidden_units", "num_layers", "memory"),
    *("vis_encode_type", "goal_conditioning_type", "deterministic", "sequence_length"),
    *("memory_size", "extrinsic", "gail", "curiosity", "rnd", "gamma", "strength", "demo_path"),
    *("use_actions", "use_vail", "encoding_size", "steps", "samples_per_update", "save_steps"),
    *("team_change", "swap_steps", "window", "play_against_latest_model_ratio", "initial_elo"),
}
OF_THE_RUN = ("threaded", "checkpoint_every", "keep_checkpoints", "initial_elo", "self_play")
SWITCHES = ("memory", "curiosity", "imitation", "demos")
MAX_LAYERS = 1000


def is_trainer_file(document: Document) -> bool:
    """A file of ours may have `behaviors` too, with our options in them."""
    values = document.values
    blocks = values["behaviors"].values() if isinstance(values.get("behaviors"), dict) else ()
    has_their_blocks = any(isinstance(each, dict) and each.keys() & BLOCKS for each in blocks)
    is_bare = "behaviors" in values and not any(blocks) and values.keys() <= {*TOP}
    return has_their_blocks or is_bare or bool(values.keys() & {*TOP[1:-1]})


def read_mlagents(
    document: Document, algorithm: str | None, env: str | None, given: Mapping[str, Any]
) -> Config | None:
    if not is_trainer_file(document):
        return None
    if env is None:
        raise OptionError(
            f"{document.path} is an ML-Agents file, which starts a new run, as in "
            f"`samedevice train --config {document.path} unity:PATH`."
        )
    file = _File(document)
    named = file.trainer()
    if algorithm not in (None, named):
        raise OptionError(f"{document.path} is for {named}, and not {algorithm}.")
    options = file.options(named, env, given)
    if unused := [*dict.fromkeys(file.unused(document.values))]:
        warn(f"these keys of {document.path} have no effect here: {', '.join(unused)}.")
    return Config(options, file.where, named)


def trainer_named_in(document: Document) -> str | None:
    return _File(document).trainer() if is_trainer_file(document) else None


class _Block:
    """A mapping in the file, laid over its counterpart in `default_settings`."""

    def __init__(self, file: "_File", *places: Keys) -> None:
        self._file, self._places = file, places

    def _find(self, key: str) -> tuple[Keys, Any]:
        found: list[tuple[Keys, Any]] = []
        for place in self._places:
            self._file.read.add(keys := (*place, key))
            found += [(keys, own)] if (own := self._file.at(place).get(key)) is not None else []
        return found[0] if found else ((*self._places[0], key), None)

    def __contains__(self, key: str) -> bool:
        return any(self._file.at(place).get(key) is not None for place in self._places)

    def __getitem__(self, key: str) -> "_Block":
        return _Block(self._file, *((*place, key) for place in self._places))

    def get(self, key: str, default: Any = None, parse: Any = None, *, to: str = "") -> Any:
        """`to` is the option that it becomes, whose errors then name this line."""
        keys, value = self._find(key)
        if value is None:
            return default
        where = self._file.document.where(*keys)
        self._file.where.setdefault(to, where)
        try:
            return parse(value) if parse else value
        except ValueError as error:
            raise OptionError(f"{where}: {key} cannot be {value!r:.80}: {error}.") from None

    def options(self, **sources: tuple[str, Any]) -> dict[str, Any]:
        """For each option, the key that it comes from as it is, and that key's default."""
        found = {name: self.get(*source, to=name) for name, source in sources.items()}
        return {name: value for name, value in found.items() if value is not None}

    def widths(self, to: str) -> list[int]:
        units = self.get("hidden_units", 128, _positive, to=to)
        return [units] * self.get("num_layers", 2, _layers)


def _positive(value: Any) -> int:
    if (count := parse_count(value)) < 1:
        raise ValueError("expected a whole number from 1")
    return count


def _layers(value: Any) -> int:
    if not 0 <= (count := parse_count(value)) <= MAX_LAYERS:
        raise ValueError(f"expected 0 to {MAX_LAYERS}")
    return count


def _above_zero(value: Any) -> float:
    if (number := parse_number(value)) <= 0:
        raise ValueError("expected a number above 0")
    return number


def _one_of(*choices: str) -> Any:
    def parse(value: Any) -> str:
        if (name := str(value).strip().lower()) not in choices:
            raise ValueError(f"expected {' or '.join(choices)}")
        return name

    return parse


_schedule = _one_of("linear", "constant")


class _File:
    def __init__(self, document: Document) -> None:
        self.document, self.read, self.where = document, set[Keys](), dict[str, str]()
        self._top, default = _Block(self, ()), ("default_settings",)
        names = self.at(("behaviors",))
        self._behaviors = {str(k): _Block(self, ("behaviors", k), default) for k in names}
        self._named = [*self._behaviors.values()]
        if "default_settings" in self._top or not names:
            self._behaviors["*"] = _Block(self, default)
        self._named = self._named or [self._behaviors["*"]]

    def at(self, keys: Keys) -> dict[Any, Any]:
        value: Any = self.document.values
        for count, key in enumerate(keys, 1):
            if not isinstance(value := value.get(key) or {}, dict):
                where = self.document.where(*keys[:count])
                raise OptionError(f"{where}: {key} has to hold indented `name: value` lines.")
        return value

    def trainer(self) -> str:
        names = {block.get("trainer_type", "ppo", _one_of(*TRAINERS)) for block in self._named}
        if len(names) > 1:
            raise OptionError(
                f"{self.document.path} has the trainers {' and '.join(sorted(names))}, and a run "
                "has one. poca also trains agents that are in no group."
            )
        return names.pop()

    def unused(self, values: dict[Any, Any], *outer: Any) -> Iterator[str]:
        """Yield the keys that nothing has read, and refuse those that ML-Agents would."""
        for key, value in values.items():
            keys, is_name = (*outer, key), outer == ("behaviors",)
            if not is_name and key not in KNOWN:
                hint = did_you_mean(str(key), KNOWN)
                raise OptionError(f"{self.document.where(*keys)}: unknown key {key!r:.80}.{hint}")
            if keys in self.read or value is None:
                continue
            if isinstance(value, dict):
                yield from self.unused(value, *keys)
            else:
                start = {"behaviors": 2, "default_settings": 1}.get(keys[0], 0)
                yield ".".join(map(str, keys[start:]))

    def options(self, trainer: str, env: str, given: Mapping[str, Any]) -> dict[str, Any]:
        run = self._run(env)
        n_envs = _given(given, "n_envs", run["n_envs"])
        # Each behaviour has its own count there. Here a run has one, of all their steps.
        most = [block.get("max_steps", 500_000, _positive, to="steps") for block in self._named]
        run["steps"] = _given(given, "steps", sum(most))
        each = {
            name: _Behavior(block, trainer, n_envs, run["steps"]).options
            for name, block in self._behaviors.items()
        }
        first = next(iter(each.values()))
        for name in [name for own in each.values() for name in own if name.startswith(OF_THE_RUN)]:
            values = [own.pop(name) for own in each.values() if name in own]
            run |= {name: any(values) if name == "threaded" else values[0]} if values else {}
        if not env.startswith("unity:"):
            if len(self._named) > 1:
                raise OptionError(f"{self.document.path} has several behaviours, and {env} none.")
            return run | first
        # A behaviour keeps what differs from the first, unless a flag overrides it.
        behaviors = {
            name: {
                k: own.get(k) for k in own | first if own.get(k) != first.get(k) and k not in given
            }
            for name, own in each.items()
        }
        for own in behaviors.values():  # only these have to be turned off where they are absent
            for name in [k for k, v in own.items() if v is None and k not in SWITCHES]:
                del own[name]
        self.where["behaviors"] = self.document.where("behaviors")
        return run | first | {"behaviors": behaviors}

    def _run(self, env: str) -> dict[str, Any]:
        top, settings = self._top, self._top["env_settings"]
        run = settings.options(
            n_envs=("num_envs", 1),
            max_restarts=("max_lifetime_restarts", None),
            worker_timeout=("timeout_wait", None),
        )
        run |= top.options(curriculum=("environment_parameters", None))
        run |= top["torch_settings"].options(device=("device", None))
        if (seed := settings.get("seed", -1, parse_count, to="seed")) != -1:
            run["seed"] = seed
        if name := top["checkpoint_settings"].get("run_id", parse=str, to="out"):
            run["out"] = str(
                Path(top["checkpoint_settings"].get("results_dir", "results", str), name)
            )
        if env.startswith("unity:"):
            keys = ("env_args", "num_areas", *["base_port"] * (env != "unity:editor"))
            kwargs = {key: settings.get(key, to="env_kwargs") for key in keys}
            kwargs |= {key: top["engine_settings"].get(key, to="env_kwargs") for key in ENGINE}
            run["env_kwargs"] = {key: value for key, value in kwargs.items() if value is not None}
        return run


def _given(given: Mapping[str, Any], name: str, default: Any) -> int:
    value = default if given.get(name) is None else given[name]
    try:
        return _positive(value)
    except ValueError as error:
        raise OptionError(f"{name} cannot be {value!r:.80}: {error}.", name) from None


class _Behavior:
    """One behaviour's options, with ML-Agents' defaults for what its block leaves out."""

    def __init__(self, block: _Block, trainer: str, n_envs: int, steps: int) -> None:
        block.get("trainer_type")
        self._block, self._hyper, self._steps = block, block["hyperparameters"], steps
        self.options: dict[str, Any] = {"norm_reward": False, "max_grad_norm": None}
        self.options |= block.options(
            threaded=("threaded", False),
            checkpoint_every=("checkpoint_interval", None),
            keep_checkpoints=("keep_checkpoints", 5),
        )
        self.options |= self._sac(n_envs) if trainer == "sac" else self._clipped(trainer, n_envs)
        self.options |= self._network() | self._rewards() | self._self_play()

    def _scheduled(self, to: str, key: str, first: float, last: float, default: str) -> Any:
        """Unless it has its own, a schedule is the learning rate's."""
        value = self._hyper.get(key, first, parse_number, to=to)
        default = self._hyper.get("learning_rate_schedule", default, _schedule)
        if self._hyper.get(f"{key}_schedule", default, _schedule) == "constant":
            return value
        return f"lin_{value}_to_{last}_by_{self._steps}" if last else f"lin_{value}"

    def _clipped(self, trainer: str, n_envs: int) -> dict[str, Any]:
        size = self._hyper.get("buffer_size", 10_240, _positive, to="n_steps")
        clip_range = self._scheduled("clip_range", "epsilon", 0.2, 0.1, "linear")
        return self._hyper.options(
            batch_size=("batch_size", 1024), n_epochs=("num_epoch", 3), gae_lambda=("lambd", 0.95)
        ) | {
            "n_steps": math.ceil(size / n_envs),
            "learning_rate": self._scheduled("learning_rate", "learning_rate", 3e-4, 0, "linear"),
            "ent_coef": self._scheduled("ent_coef", "beta", 5e-3, 1e-5, "linear"),
            "average_entropy": True,
            "clip_range": clip_range,
            "clip_range_vf": clip_range if trainer == "poca" else None,
            "log_std_init": -math.log(
                3
            ),  # its controls have a deviation of 1, and are divided by 3
        }

    def _sac(self, n_envs: int) -> dict[str, Any]:
        interval = self._hyper.get("steps_per_update", 1, _above_zero, to="train_freq")
        train_freq = max(round(interval), 1)
        temperature = self._hyper.get("init_entcoef", 1.0, _above_zero, to="ent_coef")
        return self._hyper.options(
            batch_size=("batch_size", 128),
            buffer_size=("buffer_size", 50_000),
            learning_starts=("buffer_init_steps", 0),
            tau=("tau", 0.005),
        ) | {
            "learning_rate": self._scheduled("learning_rate", "learning_rate", 3e-4, 0, "constant"),
            "train_freq": train_freq,
            "gradient_steps": max(round(n_envs * train_freq / interval), 1),
            "ent_coef": f"auto_{temperature}",
        }

    def _network(self) -> dict[str, Any]:
        network = self._block["network_settings"]
        options = network.options(norm_obs=("normalize", False))
        options |= {"net_arch": network.widths("net_arch"), "activation": "silu"}
        if "memory" in network:
            size = network["memory"].get("memory_size", 128, _positive, to="memory_size")
            options |= {"memory": "lstm", "memory_size": max(size // 2, 1)}  # it counts h and c
            options |= network["memory"].options(sequence_length=("sequence_length", 64))
        return options

    def _rewards(self) -> dict[str, Any]:
        signals = self._block["reward_signals"]
        present = [name for name in ("extrinsic", "gail", "curiosity", "rnd") if name in signals]
        present = present or ["extrinsic"]
        options = signals[present[0]].options(gamma=("gamma", 0.99))
        strengths = {name: signals[name].get("strength", 1.0, parse_number) for name in present}
        own = strengths.get("extrinsic", 0.0)
        if "gail" in present:
            options |= self._gail(signals["gail"]) | {"gail_coef": strengths["gail"]}
        elif not own:
            raise OptionError(
                "reward_signals needs extrinsic or gail: curiosity only adds to them."
            )
        # Without GAIL, the game's reward has a weight of 1, and the others keep their ratio to it.
        options["env_reward"], unit = (own, 1.0) if "gail" in present else (1.0, own)
        if kinds := [name for name in ("rnd", "curiosity") if name in present]:
            signal, rate = signals[kinds[0]], 1e-4 if kinds[0] == "rnd" else 3e-4
            options["curiosity"] = "+".join(kinds).replace("curiosity", "icm")
            options["curiosity_coef"] = max(strengths[name] for name in kinds) / unit
            options["curiosity_arch"] = _signal_widths(signal, "curiosity_arch")
            options |= signal.options(curiosity_learning_rate=("learning_rate", rate))
        return options | self._cloning(options)

    def _gail(self, signal: _Block) -> dict[str, Any]:
        widths = _signal_widths(signal, "discriminator_arch")
        return {"imitation": "gail", "discriminator_arch": widths} | signal.options(
            demos=("demo_path", None),
            discriminator_learning_rate=("learning_rate", 3e-4),
            use_actions=("use_actions", False),
            use_vail=("use_vail", False),
        )

    def _cloning(self, before: dict[str, Any]) -> dict[str, Any]:
        if "behavioral_cloning" not in self._block:
            return {}
        block = self._block["behavioral_cloning"]
        demos = block.get("demo_path", to="demos")
        if before.get("demos", demos) != demos:
            warn(f"cloning learns from GAIL's demonstrations, {before['demos']}, and not {demos}.")
        strength = block.get("strength", 1.0, parse_number, to="bc_coef")
        steps = block.get("steps", 0, parse_count)
        return {
            "demos": before.get("demos", demos),
            "imitation": "gail+bc" if "imitation" in before else "bc",
            "bc_steps": 0,
            "bc_coef": f"lin_{strength}_to_0_by_{steps}" if steps else strength,
        }

    def _self_play(self) -> dict[str, Any]:
        if "self_play" not in self._block:
            return {}
        return {"self_play": True} | self._block["self_play"].options(
            self_play_save_steps=("save_steps", 20_000),
            self_play_swap_steps=("swap_steps", 2000),
            self_play_window=("window", 10),
            self_play_latest_ratio=("play_against_latest_model_ratio", 0.5),
            initial_elo=("initial_elo", 1200),
        )


def _signal_widths(signal: _Block, to: str) -> list[int]:
    """`encoding_size` is the older name of the width."""
    if "encoding_size" in signal and "network_settings" not in signal:
        return [signal.get("encoding_size", parse=_positive, to=to)] * 2
    return signal["network_settings"].widths(to)
