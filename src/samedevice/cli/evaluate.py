"""`samedevice eval DIR`."""

import json
import sys
from contextlib import redirect_stdout

from samedevice.cli.flags import Parser, option_values
from samedevice.cli.running import run
from samedevice.options import Options
from samedevice.options.values import parse_count

DESCRIPTION = "Play episodes with a run's last agent, or with its best as DIR/best."

EXAMPLES = """\
  samedevice eval runs/pole
  samedevice eval runs/pole/best --episodes 200 --seed 10000 --json"""


def whole_number(text: str) -> int:
    return parse_count(text)


def main(argv: list[str]) -> int:
    parser = Parser("eval", DESCRIPTION, EXAMPLES, "DIR [options]")
    parser.add_run()
    add = parser.add_argument
    add("--episodes", type=whole_number, default=20, metavar="N", help="How many. [20]")
    add("--seed", type=whole_number, default=0, metavar="S", help="The first episode's seed. [0]")
    add("--max-steps", type=whole_number, default=100_000, metavar="N", help="Cut episodes. [100k]")
    add("--stochastic", action="store_true", help="Draw actions instead of taking the best.")
    add("--json", action="store_true", help="Print the result as JSON.")
    add("--device", default="auto", metavar="D", help="auto, cpu, cuda, cuda:N or mps. [auto]")
    add("--env", help="The environment. By default, the one that the agent was trained on.")
    code = {name: Options.model_fields[name] for name in ("env_kwargs", "wrappers", "encoder")}
    parser.add_options(code)
    parser.add_simulate()
    flags = parser.read(argv)
    given = option_values({name: flags[name] for name in code if name in flags})

    def job() -> None:
        from samedevice.trainers import load
        from samedevice.training.evaluation import evaluate

        # What an environment prints would spoil the JSON.
        with redirect_stdout(sys.stderr if "json" in flags else sys.stdout):
            encoder, trust_code = given.pop("encoder", None), "trust_code" in flags
            agent = load(flags["run"], flags["device"], encoder=encoder, trust_code=trust_code)
            result = evaluate(
                agent,
                flags.get("env"),
                flags["episodes"],
                flags["seed"],
                deterministic="stochastic" not in flags,
                max_steps=flags["max_steps"],
                **given,
            )
        if "json" in flags:
            names = "mean_return", "std_return", "mean_length", "returns", "info"
            summary = {name: getattr(result, name) for name in names}
            print(json.dumps(summary | {"episodes": len(result.episodes)}))
        else:
            print(result, *(f"{k}: {v:.6g}" for k, v in result.info.items()), sep="\n")

    return run(job, flags, simulate="simulate" in flags)
