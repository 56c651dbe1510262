"""Searching for options with Ray Tune. Ray is imported only once the input has been checked."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from samedevice.config import BY_ALGORITHM, Options, references
from samedevice.config.files import Config
from samedevice.config.markers import EnvTraits, StoredApart
from samedevice.config.search import (
    SearchOptions,
    check_space,
    options_in,
    parse_space,
    require_effect_in_space,
)
from samedevice.envs.making.factory import EnvFactory
from samedevice.envs.making.stored import StoredEnv
from samedevice.errors import OptionError, RunError, did_you_mean, require_extra
from samedevice.evaluation.source import eval_factory
from samedevice.integrations.formats import configured
from samedevice.runs.folder import WRITTEN, RunFolder
from samedevice.runs.trial_history import HISTORY_FILE, TrialHistory
from samedevice.training.built_in import BUILT_IN, Trainer
from samedevice.training.loading import trusted_encoder
from samedevice.training.requests import with_dataset
from samedevice.training.resuming import trainer_named
from samedevice.trust import DamagedError, require_inside, trusted

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Tuning:
    """How a tuning run ended."""

    best: Path
    """The best trial's run, for `sd.load` and `sd.resume`."""
    best_trial: int
    best_return: float
    schedule: list[dict[str, Any]]
    """The best trial's searched options in each round, with the `steps` at the round's end."""
    exploits: int


def trainable(
    algorithm: str | type[Trainer], env: Any, *, steps_per_report: int = 10_000, **options: Any
) -> type:
    """Return a `ray.tune.Trainable` whose config holds options, which win over those given here.

    A key such as `log10_learning_rate` gives an option by its logarithm.
    """
    require_extra("ray", "tuning", "ray")
    from samedevice.tuning.trial import Job, trial_class

    trainer_type = _trainer_type(algorithm)
    parsed = _parsed(trainer_type, _configured(trainer_type, env, options).options)
    if not isinstance(steps_per_report, int) or steps_per_report < 1:
        raise OptionError("steps_per_report has to be a whole number from 1.")
    factory = EnvFactory(env, parsed.env_kwargs, parsed.wrappers)
    eval_env = _eval_factory(factory, parsed)
    job = Job(trainer_type, factory, _explicit(parsed), parsed.encoder, steps_per_report, eval_env)
    return trial_class(job, remote=True)


def tune(
    algorithm: str | type[Trainer],
    env: Any,
    space: Mapping[str, Any],
    *,
    out: PathLike,
    callbacks: Sequence[Any] = (),
    **options: Any,
) -> Tuning:
    """Train a population for `steps` each, and leave the best agent in `out`/best.

    `space` maps options to "LOW:HIGH", "log:LOW:HIGH" or a list of choices. `callbacks` are Ray
    Tune's. `samedevice tune ALGO --help` lists the options.
    """
    trainer_type = _trainer_type(algorithm)
    config = _configured(trainer_type, env, options)
    options = config.options
    search = SearchOptions.parse(
        {name: options.pop(name) for name in SearchOptions.model_fields if name in options}
    )
    parsed = _parsed(trainer_type, options)
    if parsed.steps is None:
        raise OptionError("say how long each trial trains, as in steps=100_000.")
    if parsed.steps < search.rounds:
        raise OptionError(f"{parsed.steps} steps cannot be cut into {search.rounds} rounds.")
    dimensions = parse_space(space, type(parsed), options, search)
    requested = [name for name in config.requested if name in options and name != "ray_address"]
    require_effect = partial(require_effect_in_space, dimensions, type(parsed), options, requested)
    require_effect(None)
    folder = RunFolder(out)
    folder.require_unused()

    if trainer_type.algorithm.is_offline:
        if parsed.eval_env is None:
            raise OptionError("a search compares returns, which a dataset lacks. Give an eval_env.")
        parsed = _parsed(trainer_type, with_dataset(trainer_type, env, options))
        env = parsed.eval_env
    factory = EnvFactory(env, parsed.env_kwargs, parsed.wrappers, atari=parsed.atari)
    if parsed.seed is None:
        parsed = parsed.model_copy(update={"seed": secrets.randbelow(2**31)})
    eval_env = _eval_factory(factory, parsed)
    history = TrialHistory(
        algorithm=trainer_type.algorithm.name,
        env=StoredEnv.of(factory),
        eval_env=StoredEnv.of(eval_env, factory) if eval_env else None,
        has_encoder=parsed.encoder is not None,
        encoder=references.name_of(parsed.encoder),
        options=parsed.stored(only_given=True),
        search=search,
        space=dimensions,
    )
    return _run(history, folder, trainer_type, factory, eval_env, parsed, callbacks, require_effect)


def resume_tuning(
    path: PathLike,
    env: Any = None,
    *,
    trust_code: bool = False,
    callbacks: Sequence[Any] = (),
    **options: Any,
) -> Tuning:
    """Continue a tuning run. Code that it names is opened as `sd.resume` opens it."""
    folder = RunFolder(path)
    history = TrialHistory.read(folder.path)
    shares = {k: options.pop(k) for k in ("gpus_per_trial", "cpus_per_trial") if k in options}
    history.search = SearchOptions.parse(dict(history.search) | shares)
    given_demos = options.pop("demos", None)
    trainer_type = trainer_named(history.algorithm)
    kind = trainer_type.algorithm.options_type
    apart = kind.marked(StoredApart)  # never stored among the options, unless they were planted
    history.options = {k: v for k, v in history.options.items() if k not in apart}
    functions = {function.option for function in kind.parse(history.options).schedule_functions()}
    if refused := sorted(options.keys() - (apart - {"out"}) - functions):
        raise OptionError(
            f"{refused[0]} cannot change in a tuning run. To train its best agent on, resume "
            f"{folder.path / 'best'}."
        )
    if history.has_encoder and options.get("encoder") is None:
        options["encoder"] = trusted_encoder(history.encoder, trust_code)
    require_inside(folder.path, WRITTEN)
    if given_demos is not None:
        history.options["demos"] = os.fspath(given_demos)
    else:
        trusted("demos", history.options.get("demos"), trust_code)
    for name in ("init_from", "behaviors", "replay_from"):
        trusted(name, history.options.get(name), trust_code)
    parsed = _parsed(trainer_type, history.options | options)
    for function in parsed.schedule_functions():
        if function.option not in options or function is not getattr(parsed, function.option):
            function.require_trust(trust_code)
    _check_stored_space(history, kind, trust_code)
    given = (getattr(parsed, k) if k in options else None for k in ("env_kwargs", "wrappers"))
    factory = history.env.factory(env, *given, trust_code=trust_code)
    if eval_env := _eval_factory(factory, parsed):
        history.eval_env = StoredEnv.of(eval_env, factory)
    elif history.eval_env:
        eval_env = history.eval_env.factory(trust_code=trust_code, given_as="eval_env")
    # What was given holds for the next resume too.
    history.env, history.encoder = StoredEnv.of(factory), references.name_of(parsed.encoder)
    history.has_encoder = parsed.encoder is not None
    history.options |= parsed.model_dump(include=functions & options.keys())
    return _run(history, folder, trainer_type, factory, eval_env, parsed, callbacks)


def _check_stored_space(history: TrialHistory, model: type[Options], trust_code: bool) -> None:
    """Validate a stored space and its trials' configs as if the user had just given them."""
    configs = [{each.key: value} for each in history.space for value in each.choices]
    try:
        check_space(history.space, model, history.options, history.search)
        for entry in history.rounds:
            model.parse(history.options | options_in(entry.config, model))
            configs.append(entry.config)
    except OptionError as error:
        raise DamagedError(f"{HISTORY_FILE} is damaged: {error}") from None
    for searched in (options_in(config, model) for config in configs):
        for name, value in searched.items():
            trusted(name, value, trust_code)
        for function in model.parse(history.options | searched).schedule_functions():
            if function.option in searched or "behaviors" in searched:
                function.require_trust(trust_code)


def _run(
    history: TrialHistory,
    folder: RunFolder,
    trainer_type: type[Trainer],
    factory: EnvFactory,
    eval_env: EnvFactory | None,
    options: Options,
    callbacks: Sequence[Any],
    require_effect: Callable[[EnvTraits], None] | None = None,
) -> Tuning:
    require_extra("ray", "tuning", "ray", "sklearn", "tensorboardX")
    devices = ("cuda", "cuda:0") if history.search.gpus_per_trial else ("cpu",)
    if options.device not in ("auto", *devices):
        raise OptionError(
            f"device is {options.device!r}, but trials learn on a GPU exactly when gpus_per_trial "
            "is above 0, as in gpus_per_trial=0.25."
        )
    from samedevice.tuning.population import Population
    from samedevice.tuning.trial import Job

    per_round = history.options["steps"] / history.search.rounds
    job = Job(trainer_type, factory, _explicit(options), options.encoder, per_round, eval_env)
    Population(job, history, folder, options.ray_address).run(callbacks, require_effect)
    trial, best_return, path = history.best_trial, history.best_return, folder.path
    if trial is None or best_return is None:
        raise RunError(f"every trial diverged. {path / HISTORY_FILE} has the options they tried.")
    schedule = [{"steps": entry.steps, **entry.options} for entry in history.schedule(trial)]
    return Tuning(path / "best", trial, best_return, schedule, len(history.exploits))


def _trainer_type(algorithm: str | type[Trainer]) -> type[Trainer]:
    if isinstance(algorithm, type) and issubclass(algorithm, Trainer):
        return algorithm
    if (name := str(algorithm).lower()) not in BY_ALGORITHM:
        raise OptionError(f"unknown algorithm {algorithm!r}.{did_you_mean(name, BY_ALGORITHM)}")
    return BUILT_IN[name]


def _configured(trainer_type: type[Trainer], env: Any, options: dict[str, Any]) -> Config:
    name = env if isinstance(env, str) else EnvFactory(env).name
    return configured(options, trainer_type.algorithm.name, name)


def _parsed(trainer_type: type[Trainer], options: Mapping[str, Any]) -> Options:
    parsed = trainer_type.algorithm.options_type.parse(options)
    if parsed.runners or parsed.learners > 1 or parsed.out:
        raise OptionError(
            "a trial is one Ray actor, whose files Tune keeps: it takes no runners, learners or "
            "out of its own. It can be threaded, and have workers."
        )
    if parsed.track or parsed.stop_patience or parsed.stop_at_return is not None:
        raise OptionError("the search ends and logs its trials: they take no track or stop option.")
    return parsed


def _eval_factory(training: EnvFactory, options: Options) -> EnvFactory | None:
    return None if options.eval_env is None else eval_factory(training, options.eval_env)


def _explicit(options: Options) -> dict[str, Any]:
    """Only what was given, so that the defaults can still suit the task."""
    options.load_functions()  # here, since another machine need not have their files
    names = options.model_fields_set - Options.marked(StoredApart)  # which a `Job` holds apart
    return {name: getattr(options, name) for name in names}
