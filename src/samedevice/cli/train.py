"""`samedevice train ALGO ENV`."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

from samedevice import ALGORITHMS
from samedevice.check.memory.options import add_card_flags
from samedevice.cli.flags import DEFAULT_STEPS, TrainingParser
from samedevice.cli.running import command_line, new_folder, pop_card, run
from samedevice.config import BY_ALGORITHM, OfflineOptions
from samedevice.config.markers import Setup
from samedevice.errors import OptionError
from samedevice.integrations.formats import configured, naming_lines

DESCRIPTION = f"""\
Train an agent: by default for {DEFAULT_STEPS:,} steps, in a new folder under runs/.
`samedevice train ALGO --help` lists an algorithm's options."""

EXAMPLES = """\
  samedevice train ppo CartPole-v1 --out runs/pole
  samedevice train dqn Acrobot-v1 --seeds 0,1,2 --out runs/acrobot
  samedevice train ppo my_env.py:MyEnv --steps 50k --env-kwargs size=8 --simulate"""


def main(argv: list[str]) -> int:
    parser = TrainingParser("train", DESCRIPTION, EXAMPLES, "ALGO ENV [options]")
    parser.add_argument(
        "--seeds", nargs="+", metavar="S", help="A run for each, in OUT/seed-S, unless it is there."
    )
    parser.add_jobs()
    add_card_flags(parser.add_argument)
    algorithm, flags = parser.read_for_algorithm(argv)
    env, simulate = flags.pop("env"), flags.pop("simulate", False)
    card = pop_card(flags, simulate)
    if "seeds" in flags and "seed" in flags:
        parser.error("give --seed or --seeds, not both")
    seeds = _seeds(flags.pop("seeds")) if "seeds" in flags else []
    if (jobs := flags.pop("jobs", None)) and not seeds:
        parser.error("--jobs needs --seeds")

    config = configured(flags, algorithm, env)
    options = config.options
    with naming_lines(config.where):
        parsed = BY_ALGORITHM[algorithm].parse(options)
    options["steps"] = parsed.steps or DEFAULT_STEPS
    out = options["out"] = parsed.out or new_folder(algorithm, env)

    def job() -> None:
        from samedevice.cli.seeds import SeedRun, default_jobs, require_same_experiment, train_seeds
        from samedevice.cli.training import Opener, train_to_the_end
        from samedevice.runs.folder import RunFolder
        from samedevice.runs.rerun import replaces_a_run

        trainer = next(name for name in ALGORITHMS if name.lower() == algorithm)
        start = partial(Opener, trainer, env, config=config)

        def again(folder: str, **more: Any) -> Opener:
            """Code that is named again needs no trust, and `ray_address` is not stored."""
            given = options | {"out": folder}
            own = {name: given[name] for name in given.keys() & parsed.marked(Setup)}
            is_offline = isinstance(parsed, OfflineOptions)
            return Opener("resume", folder, None if is_offline else env, **own, **more)

        folders = {seed: str(Path(out, f"seed-{seed}")) for seed in seeds}
        found = [] if parsed.rerun or not seeds else RunFolder(out).seeds()
        begun = [str(Path(out, each.name)) for each in found]
        for folder in (out, *(each for each in folders.values() if each not in begun)):
            if not replaces_a_run(RunFolder(folder), parsed.rerun):
                RunFolder(folder).require_unused()
        if not seeds:
            train_to_the_end(start(), again(out), out, dict(parsed))
            return
        if begun:
            require_same_experiment(lambda scratch: start(out=scratch), begun)
        runs = []
        for seed, folder in folders.items():
            # What the run names has just been found to be what the command names.
            resume = again(folder, steps=options["steps"], trust_code=True)
            if folder in begun and RunFolder(folder).newest().manifest.steps >= options["steps"]:
                print(f"{folder} is complete.")
            else:
                first = resume if folder in begun else start(seed=seed, out=folder)
                runs.append(SeedRun(first, resume, folder))
        train_seeds(runs, dict(parsed), jobs or default_jobs(dict(parsed), env))
        print(f"See them together: {command_line('report', out)}")

    gpus = parsed.learners + math.ceil(parsed.runners * parsed.gpus_per_runner)
    return run(job, options, simulate=simulate, gpus_wanted=gpus, card=card)


def _seeds(words: list[str]) -> list[int]:
    parts = re.findall(r"[^\s,\[\]]+", " ".join(words))
    if not parts or not all(re.fullmatch(r"[0-9]{1,18}", part) for part in parts):
        raise OptionError(f"--seeds takes whole numbers, as in 0,1,2, not {' '.join(words)!r:.80}.")
    return list(dict.fromkeys(map(int, parts)))
