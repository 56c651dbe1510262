"""What the commands that play episodes share."""

from typing import Any

from samedevice.cli.flags import Parser, option_values
from samedevice.config import Options
from samedevice.config.values import parse_count

CODE = ("env_kwargs", "wrappers", "encoder")


def whole_number(text: str) -> int:
    return parse_count(text)


class PlayParser(Parser):
    def __init__(self, command: str, description: str, example: str, usage: str) -> None:
        super().__init__(command, description, example, usage)
        self.add_run()
        add, number = self.add_argument, whole_number
        add("--episodes", type=number, metavar="N", help="How many. [20]")
        add("--seed", type=number, default=0, metavar="S", help="The first episode's seed. [0]")
        add("--max-steps", type=number, default=100_000, metavar="N", help="Cut episodes. [100k]")
        add("--stochastic", action="store_true", help="Draw actions instead of taking the best.")
        add("--device", default="auto", metavar="D", help="auto, cpu, cuda, cuda:N or mps. [auto]")
        add("--env", help="The environment. By default, the one that the agent was trained on.")
        self.add_options({name: Options.model_fields[name] for name in CODE})
        self.add_simulate()


def load_agent(flags: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the run's agent, and the arguments that say how it is to play."""
    from samedevice.loading import load

    given = option_values({name: flags[name] for name in CODE if name in flags})
    encoder, trust_code = given.pop("encoder", None), "trust_code" in flags
    agent = load(flags["run"], flags["device"], encoder=encoder, trust_code=trust_code)
    playing = {name: flags.get(name) for name in ("env", "seed", "max_steps")}
    playing["episodes"] = flags.get("episodes", 20)
    return agent, playing | given | {"deterministic": "stochastic" not in flags}
