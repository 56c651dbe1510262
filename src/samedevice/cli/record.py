"""`samedevice record DIR`."""

from samedevice.cli.flags import PlayParser
from samedevice.cli.running import load_agent, run

DESCRIPTION = "Write episodes of a run's agent as a Minari dataset, for `train --demos`."

EXAMPLES = """\
  samedevice record runs/swing --episodes 50 --out demos/swing
  samedevice train sac Pendulum-v1 --demos demos/swing --imitation gail --env-reward 0"""


def main(argv: list[str]) -> int:
    parser = PlayParser("record", DESCRIPTION, EXAMPLES, "DIR --out DEMOS [options]")
    parser.add_argument("--out", required=True, metavar="DEMOS", help="A new folder to write.")
    flags = parser.read(argv)

    def job() -> None:
        from samedevice.evaluation.evaluate import record

        agent, playing = load_agent(flags)
        print(f"Wrote {flags['out']}: {record(agent, flags['out'], **playing)}")

    return run(job, flags, simulate="simulate" in flags)
