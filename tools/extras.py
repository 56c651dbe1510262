"""Check that each extra alone does its job: `python -m tools.extras [EXTRA ...]`. It needs uv.

Each is installed in a new environment, from a wheel and from a git URL of the last commit. All
share this interpreter's PyTorch, and nothing else of it. The job of `ray` starts a local Ray.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import tomli

ROOT = Path(__file__).parents[1]
FOR_DEVELOPERS = {"test", "bench", "compat", "lint"}
PRELUDE = """
import os, pathlib, samedevice as sd
from samedevice.cli.main import main
assert "site-packages" in sd.__file__
SMALL = dict(n_envs=1, n_steps=8, n_epochs=1, fused=False, progress=False, device="cpu")
def trained(env="CartPole-v1", **options):
    with sd.PPO(env, **SMALL | options) as trainer:
        return trainer.learn(8).agent
"""
JOBS = {
    "none": """
trained(out="run", fused=True).save("agent")
assert main(["eval", "agent"]) == main(["report", "run", "--no-baseline"]) == 0
assert pathlib.Path(sd.__file__).with_name("training").joinpath("constructors.pyi").exists()
""",
    "atari": 'trained("ALE/Pong-v5", atari=True)',
    "export": """
trained().save("agent")
assert main(["export", "agent"]) == 0 and os.path.getsize("agent.onnx")
""",
    "figures": """
trained(out="run")
assert main(["report", "run", "--out", "run.pdf"]) == 0
""",
    "imitation": """
sd.record("random", "demos", "CartPole-v1", episodes=2)
trained(demos="demos", imitation="bc", bc_steps=2)
""",
    "mlflow": """
trained(track="mlflow")
import mlflow
assert mlflow.search_runs(output_format="list")[0].data.metrics["steps"] == 8
""",
    "ray": """
options = dict(steps=16, rounds=2, population=2, cpus_per_trial=0.5, out="search")
assert sd.tune("ppo", "CartPole-v1", {"gamma": "0.9:0.99"}, **SMALL, **options).best.exists()
""",
    "unity": """
import importlib, pkgutil, samedevice.integrations.unity as unity
for module in pkgutil.walk_packages(unity.__path__, unity.__name__ + "."):
    importlib.import_module(module.name)
import samedevice.integrations.unity.demonstrations, PIL.Image
""",
    "video": """
agent = trained()
sd.evaluate(agent, episodes=1, video="pole.mp4")
sd.evaluate(agent, episodes=1, max_steps=2, render=True)
assert os.path.getsize("pole.mp4")
""",
    "wandb": """
trained(track="wandb")
assert list(pathlib.Path("wandb").glob("offline-run-*"))
""",
}
JOBS["teams"] = """
import gymnasium as gym, pettingzoo
class Pair(pettingzoo.ParallelEnv):
    metadata, possible_agents = {}, ["a", "b"]
    observation_space = action_space = lambda self, agent: gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return dict(a=0, b=1), {}
    def step(self, actions):
        self.agents = []
        return dict(a=0, b=1), actions, dict(a=True, b=True), {}, {}
sd.POCA(Pair, **SMALL).learn(8)
"""
JOBS["all"] = JOBS["teams"] + JOBS["atari"]
# Nothing is to leave the machine, or to need a screen.
VARIABLES = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
VARIABLES |= {"MLFLOW_DISABLE_TELEMETRY": "true", "SDL_VIDEODRIVER": "dummy"}
VARIABLES |= {"SDL_AUDIODRIVER": "dummy", "PYTHONPATH": "", "MLFLOW_TRACKING_URI": ""}


def uv(*arguments):
    subprocess.run(["uv", "--quiet", *map(str, arguments)], check=True)


def lend_torch(folder):
    """Return what it requires. A folder of links hides the packages that are beside it."""
    torch = distribution("torch")
    folder.mkdir()
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (folder / name).symlink_to(torch.locate_file(name))
    return [each for each in torch.requires if not re.search(r"extra ==|nvidia|cuda|triton", each)]


def passes(extra, source, scratch, requirements):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        uv("venv", "--python", sys.executable, venv := Path(folder, "venv"))
        python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        name = "samedevice" if extra == "none" else f"samedevice[{extra}]"
        wanted = f"{name} @ {source}", *requirements
        uv("pip", "install", "--python", python, "--override", scratch / "override.txt", *wanted)
        (next(venv.rglob("site-packages")) / "torch.pth").write_text(str(scratch / "torch"))
        job = [python, "-c", PRELUDE + JOBS[extra]]
        done = subprocess.run(job, cwd=folder, env=os.environ | VARIABLES, capture_output=True)
    outcome = f"FAILED\n{done.stderr.decode()[-3000:]}" if done.returncode else "works"
    print(f"{extra} from {source.partition(':')[0]}: {outcome}", flush=True)
    return not done.returncode


def main():
    project = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = ["none", *sorted(project["optional-dependencies"].keys() - FOR_DEVELOPERS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", metavar="EXTRA", help=", ".join(declared))
    parser.add_argument("--only", choices=["wheel", "git"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        requirements = lend_torch((scratch := Path(folder)) / "torch")
        (scratch / "override.txt").write_text("torch; sys_platform == 'never'")
        uv("build", "--wheel", "--out-dir", scratch, ROOT)
        commit = subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True)
        sources = {"wheel": next(scratch.glob("*.whl")).as_uri()}
        sources["git"] = f"git+{ROOT.as_uri()}@{commit.strip()}"
        results = [
            passes(extra, source, scratch, requirements)
            for extra in arguments.extras or declared
            for kind, source in sources.items()
            if arguments.only in (None, kind)
        ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
