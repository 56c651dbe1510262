"""rllib_ppo.py local|remote|copy-moved: RLlib's PPO with its learner on a GPU."""

import sys

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.common import NumpyToTensor
from ray.rllib.core.rl_module.rl_module import RLModuleSpec


class MovesItsOwnCopy(DefaultPPOTorchRLModule):
    """Moves the batch for itself, which leaves the loss with the original."""

    def _moved(self, batch):
        device = next(self.parameters()).device
        return {key: value.to(device) for key, value in batch.items() if hasattr(value, "to")}

    def _forward_train(self, batch, **kwargs):
        return super()._forward_train(self._moved(batch), **kwargs)

    def compute_values(self, batch, embeddings=None):
        return super().compute_values(self._moved(batch), embeddings)


class KeepsBatchOnCpu(PPOTorchLearner):
    def build(self):
        super().build()
        self._learner_connector[NumpyToTensor][0]._device = "cpu"


mode = sys.argv[1]
remote = int(mode == "remote")
ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
config = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=remote)
    .learners(num_learners=remote, num_gpus_per_learner=0.5 if remote else 1)
    .training(train_batch_size_per_learner=128, minibatch_size=64, num_epochs=1)
)
if mode == "copy-moved":
    config.rl_module(rl_module_spec=RLModuleSpec(module_class=MovesItsOwnCopy))
    config.learners(learner_class=KeepsBatchOnCpu)
algorithm = config.build_algo()
for _ in range(2):
    algorithm.train()
devices = algorithm.learner_group.foreach_learner(
    lambda learner: str(next(learner.module["default_policy"].parameters()).device)
)
assert [result.get() for result in devices] == ["cuda:0"]
algorithm.stop()
