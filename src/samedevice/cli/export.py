"""`samedevice export DIR`."""

from pathlib import Path

from samedevice.cli.flags import Parser
from samedevice.cli.running import run
from samedevice.errors import OptionError
from samedevice.options import Options

DESCRIPTION = "Write a run's agent as one ONNX file, with its normaliser, mask and memory inside."

EXAMPLES = """\
  samedevice export runs/pole
  samedevice export runs/pole/best --out pole.onnx"""


def main(argv: list[str]) -> int:
    parser = Parser("export", DESCRIPTION, EXAMPLES, "DIR [options]")
    parser.add_run()
    parser.add_argument("--out", metavar="FILE", help="The file to write. [DIR/agent.onnx]")
    parser.add_options({"encoder": Options.model_fields["encoder"]})
    flags = parser.read(argv)
    out = Path(flags.get("out", flags["run"])).expanduser()
    if out.is_dir():
        out /= "agent.onnx"
        if out.is_symlink():
            raise OptionError(f"{out} is a link. Name the file to write with --out.")

    def job() -> None:
        from samedevice.policy.export import export_onnx
        from samedevice.trainers import load

        trust_code = "trust_code" in flags
        agent = load(flags["run"], "cpu", encoder=flags.get("encoder"), trust_code=trust_code)
        names = export_onnx(agent.policy, out)
        print(f"Wrote {out}: {', '.join(names['inputs'])} -> {', '.join(names['outputs'])}")

    return run(job, flags, simulate=False)
