"""`samedevice train ALGO ENV`."""

import re
from itertools import count
from pathlib import Path

from samedevice.cli.flags import Parser, naming_lines, with_config
from samedevice.cli.running import gpus_for, run, train_to_the_end
from samedevice.errors import OptionError, did_you_mean
from samedevice.options import BY_ALGORITHM

DEFAULT_STEPS = 100_000

DESCRIPTION = f"""\
Train an agent: by default for {DEFAULT_STEPS:,} steps, in a new folder under runs/.
`samedevice train ALGO --help` lists an algorithm's options."""

EXAMPLES = """\
  samedevice train ppo CartPole-v1 --out runs/pole
  samedevice train ppo my_env.py:MyEnv --steps 50k --env-kwargs size=8 --simulate"""


def main(argv: list[str]) -> int:
    parser = Parser("train", DESCRIPTION, EXAMPLES, "ALGO ENV [options]")
    parser.add_argument("algorithm", metavar="ALGO", help=f"One of {', '.join(BY_ALGORITHM)}.")
    parser.add_argument("env", metavar="ENV", help="A Gymnasium id, file.py:Name or module:Name.")
    parser.add_argument("--config", metavar="FILE", help="Options in YAML or TOML. Flags win.")
    parser.add_simulate()
    algorithm = next((word.lower() for word in argv if word.lower() in BY_ALGORITHM), None)
    if algorithm is not None:
        parser.add_options(BY_ALGORITHM[algorithm].model_fields)
    elif argv and not argv[0].startswith("-"):
        raise OptionError(
            f"unknown algorithm {argv[0]!r}.{did_you_mean(argv[0], BY_ALGORITHM)} Write "
            f"`samedevice train ALGO ENV`, where ALGO is one of {', '.join(BY_ALGORITHM)}."
        )
    flags = parser.read(argv)
    if algorithm is None or flags.pop("algorithm").lower() != algorithm:
        parser.error("the algorithm comes first, and then the environment")
    env, simulate = flags.pop("env"), flags.pop("simulate", False)

    options, where = with_config(flags)
    with naming_lines(where):
        parsed = BY_ALGORITHM[algorithm].parse(options)
    options["steps"] = parsed.steps or DEFAULT_STEPS
    options["out"] = parsed.out or _new_folder(algorithm, env)

    def job() -> None:
        from samedevice.trainers.opening import trainer_named

        with naming_lines(where):
            trainer = trainer_named(algorithm)(env, **options)
        train_to_the_end(trainer, options["out"])

    return run(job, options, simulate=simulate, gpus_wanted=gpus_for(parsed))


def _new_folder(algorithm: str, env: str) -> str:
    name = re.sub(r"[^\w.-]", "-", env.rpartition(":")[2])
    folders = (Path("runs", f"{algorithm}-{name}-{number}") for number in count(1))
    return str(next(folder for folder in folders if not folder.exists()))
