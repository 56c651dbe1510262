"""`samedevice eval DIR`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from samedevice.cli.flags import PlayParser
from samedevice.cli.running import load_agent, run

DESCRIPTION = """\
Play episodes with a run's last agent, its best as DIR/best, or a saved agent.
The folder of --seeds gives each run's result, and their mean with its 95% interval."""

EXAMPLES = """\
  samedevice eval runs/pole
  samedevice eval runs/pole/best --episodes 200 --seed 10000 --json
  samedevice eval runs/pole --render
  samedevice eval runs/pole --video pole.mp4
  samedevice eval runs/connect-four/best --opponent random --episodes 1000"""


def main(argv: list[str]) -> int:
    parser = PlayParser("eval", DESCRIPTION, EXAMPLES, "DIR [options]")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    parser.add_argument(
        "--video", metavar="FILE", help="Film the episodes, by default 3, as .mp4, .webm or .gif."
    )
    parser.add_argument(
        "--render", action="store_true", help="Show the episodes, by default 3, as they are played."
    )
    parser.add_argument(
        "--opponent", metavar="WHO", help="What plays a game's other teams: random, or a run."
    )
    parser.add_argument("--team", metavar="NAME", help="The team to play. By default each in turn.")
    parser.add_common_options("autoreset")
    flags = parser.read(argv)
    if "video" in flags or "render" in flags:
        flags.setdefault("episodes", 3)

    def job() -> None:
        from samedevice.runs.folder import RunFolder

        if not (seeds := RunFolder(flags["run"]).seeds(warn_of_failed=True)) or "video" in flags:
            result = _evaluate(flags)
            info = (f"{name}: {value:.6g}" for name, value in result.info.items())
            print(*[json.dumps(_summary(result))] if "json" in flags else [result, *info], sep="\n")
        else:
            results = {each.name: _evaluate(flags | {"run": each}) for each in seeds}
            print(_over_seeds(results, as_json="json" in flags))

    return run(job, flags, simulate="simulate" in flags)


def _evaluate(flags: dict[str, Any]) -> Any:
    from samedevice.evaluation.evaluate import evaluate

    # What an environment prints would spoil the JSON.
    with redirect_stdout(sys.stderr if "json" in flags else sys.stdout):
        agent, playing = load_agent(flags)
        playing |= {name: flags.get(name) for name in ("video", "autoreset", "opponent", "team")}
        if playing["opponent"] not in (None, "random"):
            playing["opponent"] = load_agent(flags | {"run": flags["opponent"]})[0]
        return evaluate(agent, **playing, render="render" in flags)


def _summary(result: Any) -> dict[str, Any]:
    names = "mean_return", "std_return", "mean_length", "returns", "team_returns", "info"
    return {name: getattr(result, name) for name in names} | {"episodes": len(result.episodes)}


def _over_seeds(results: dict[str, Any], *, as_json: bool) -> str:
    from samedevice.report.results import shown
    from samedevice.report.statistics import interquartile_mean, mean

    returns = [result.mean_return for result in results.values()]
    average, middle = mean(returns), interquartile_mean(returns)
    if as_json:
        each = {name: _summary(result) for name, result in results.items()}
        whole = {"mean_return": average.value, "mean_interval": average[1:]}
        return json.dumps(whole | {"iqm": middle.value, "iqm_interval": middle[1:], "seeds": each})
    lines = [f"{name}: {result}" for name, result in results.items()]
    return "\n".join([*lines, f"{len(returns)} seeds: mean {shown(average)}, IQM {shown(middle)}"])
