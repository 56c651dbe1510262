"""Write the small runs with which the tests prove that a format version still opens.

python -m tools.store_runs     (once, when the version changes)
"""

import contextlib
import json
import tempfile
from pathlib import Path

import samedevice as sd
from samedevice.runs.checkpoint import VERSION
from tests.support.envs import Strict
from tests.support.teams import Crew
from tests.support.training import ROOT, algorithm_of, gradient_steps, small

RICH = {"observation": "nested", "action": "mixed", "mask": "info"}
REPLAY = {"buffer_size": 120}
RUNS = {
    "ppo": ("PPO", Strict, RICH, {"memory": "lstm", "features_dim": 2, "kl_coef": 0.5}),
    "dqn": (
        "DQN",
        Strict,
        {"action": "multidiscrete", "mask": "method"},
        REPLAY | {"frame_stack": 2, "prioritized_replay": True},
    ),
    "sac": (
        "SAC",
        Strict,
        {"observation": "discrete", "action": "box"},
        REPLAY | {"memory": "gru"},
    ),
    "poca": ("POCA", Crew, {"mask": "info", "other_action": "box"}, {"threaded": True}),
    "gail": ("PPO", Strict, {}, {"imitation": "gail", "discriminator_arch": [4]}),
}

if __name__ == "__main__":
    for name, (algorithm, env, kwargs, options) in RUNS.items():
        folder = ROOT / f"tests/runs/stored/v{VERSION}" / name
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            if "imitation" in options:
                sd.record("random", "demos", env, episodes=2)
                options = options | {"demos": "demos"}
            trainer = small(algorithm, env, env_kwargs=kwargs, learning_rate=0.01, **options)
        trainer.learn(200).save(folder)
        Path(folder, ".lock").unlink(missing_ok=True)
        expected = {
            "steps": trainer.steps,
            "gradient_steps": int(gradient_steps(algorithm_of(trainer))),
            "returns": sd.evaluate(trainer.agent, episodes=5).returns,
        }
        Path(folder, "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
