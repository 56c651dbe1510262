"""Advantage actor-critic, as an example of adding an algorithm: python examples/a2c.py"""

import samedevice as sd
from samedevice import toolkit


class A2COptions(toolkit.Options):
    n_steps: int = 8
    ent_coef: float = 0.01


class A2CAlgorithm(toolkit.Algorithm[A2COptions]):
    name = "a2c"
    options_type = A2COptions
    head = "gaussian"
    default_n_envs = 8

    def sampling(self, clock):
        return toolkit.Sampling(self.options.n_steps, estimates=True)

    def update(self, batch, clock):
        policy, values = self.policy, batch.estimates["values"]
        next_values, gamma = batch.estimates["next_values"], self.options.gamma
        advantages = toolkit.generalised_advantages(
            batch.rewards, values, next_values, batch.ended, gamma, lambda_=1.0
        )
        targets = {"advantages": advantages, "returns": advantages + values}
        for rows in toolkit.Minibatches(batch, targets, self, batch_size=values.size).epoch():
            with policy.learning(repeatable=True):
                features = policy.features(rows)
                outputs = policy.actor(features.policy)
                log_probs, choices = policy.head.log_prob(outputs, rows.get("mask"), rows)
                value_loss = (policy.critic(features.value)[:, 0] - rows["returns"]).square().mean()
                bonus = self.options.ent_coef * policy.head.mean_entropy(choices)
                self.descend(value_loss - (log_probs * rows["advantages"]).mean() - bonus, clock)
            self.log(value_loss=value_loss)


class A2C(sd.Trainer):
    algorithm = A2CAlgorithm


if __name__ == "__main__":
    print(sd.evaluate(A2C("CartPole-v1", seed=0).learn(50_000).agent))
