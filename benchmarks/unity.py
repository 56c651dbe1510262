"""Decisions a second beside `mlagents-learn`, from one trainer file, against the stand-in player.

    python benchmarks/unity.py PYTHON [--steps 6000] [--areas 16] [--threaded]

PYTHON is an interpreter that has mlagents 1.1.0. The time is the player's, from its first call to
its last, so neither trainer's start-up counts.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.unity import build, report

TRAINER_FILE = """\
behaviors:
  Doors:
    trainer_type: poca
    hyperparameters: {{batch_size: 128, buffer_size: 512, learning_rate: 3.0e-3}}
    network_settings: {{hidden_units: 64, num_layers: 2}}
    max_steps: {steps}
    threaded: {threaded}
"""

# ML-Agents listens on every interface.
ON_LOOPBACK = """
import grpc._server, mlagents_envs.rpc_communicator as rpc
listen = grpc._server._Server.add_insecure_port
def on_loopback(self, address):
    return listen(self, address.replace("[::]", "127.0.0.1"))
grpc._server._Server.add_insecure_port = on_loopback
rpc.RpcCommunicator.check_port = lambda self, port: None
from mlagents.trainers.learn import main
main()
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python")
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--areas", type=int, default=16)
    parser.add_argument("--threaded", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, speeds = Path(name), {}
        game, config = build(folder, "--areas", args.areas), folder / "trainer.yaml"
        config.write_text(TRAINER_FILE.format(**vars(args)))
        ours = [sys.executable, "-m", "samedevice", "train", "--config", config, game]
        commands = {
            "samedevice": [*ours, "--seed=0", "--eval-every=0", "--device=cpu"],
            "mlagents-learn": [
                args.python,
                "-c",
                ON_LOOPBACK,
                config,
                f"--env={game[6:]}",
                "--seed=0",
            ],
        }
        for trainer, words in commands.items():
            (folder / "report.json").unlink(missing_ok=True)
            result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
            if not (folder / "report.json").exists():
                sys.exit(result.stdout + result.stderr)
            seen = report(folder)
            speeds[trainer] = seen["decisions"] / seen["seconds"]
            last = seen["return_by_tenth"][-1]
            print(
                f"{trainer}: {speeds[trainer]:,.0f} decisions a second, last tenth's return {last}"
            )
    ratio = speeds["samedevice"] / speeds["mlagents-learn"]
    print(f"ratio {ratio:.1f}, target 5")
    return int(ratio < 5)


if __name__ == "__main__":
    sys.exit(main())
